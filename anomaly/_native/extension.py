"""The extension, with its types. Importing this builds it if need be."""

from . import load

load()

from . import _C as native  # noqa: E402

__all__ = ["native"]
