"""The guard that stays on: one scan a step, and a traced replay of any step that goes bad.

The names are imported on demand, so that reading a bundle's report builds no extension.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .guard import Guard
    from .isolation import is_replaying
    from .reproduction import replay

__all__ = ["Guard", "is_replaying", "replay"]

_HOMES = {"Guard": ".guard", "is_replaying": ".isolation", "replay": ".reproduction"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
