"""The native extension, built on first use against the torch in use.

Importing this package neither imports torch nor builds anything.
"""

import os
import threading
from typing import Any

from . import sources
from .errors import BuildError
from .loader import Loader

__all__ = ["BuildError", "describe", "load", "loaded", "sources"]

_module: Any = None
_loading = threading.Lock()


def load() -> Any:
    """Returns the extension module, and builds it first if no binary fits. Raises BuildError.

    No annotation can say "this module". To have calls checked against `_C.pyi`, write
    `from anomaly._native import _C`, which works once this has returned.
    """
    global _module
    if _module is None:
        with _loading:
            if _module is None:
                _module = Loader(sources.CSRC).load()
    return _module


def loaded() -> Any:
    """Returns the extension module if this process has loaded it, and None if not."""
    return _module


def describe() -> dict[str, Any]:
    """Says what `load` would use and whether it is built, as JSON-ready data. Builds nothing."""
    return {**Loader(sources.CSRC).describe(), "loaded": _module is not None}


def _renew_lock() -> None:
    # A thread that was loading does not exist in a forked child, and would never release the lock.
    global _loading
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
