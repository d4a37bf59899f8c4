"""Replaces an attribute of torch's for as long as the mode is on."""

from collections.abc import Callable
from typing import Any


class Patch:
    """`wrap` is given the original, and returns what stands in for it."""

    def __init__(self, name: str, wrap: Callable[[Any], Any]) -> None:
        self._name, self._wrap = name, wrap
        self._applied: tuple[object, Any, Any] | None = None

    def apply(self, owner: object) -> None:
        if self._applied is None:
            original = getattr(owner, self._name)
            self._applied = owner, original, self._wrap(original)
            setattr(owner, self._name, self._applied[2])

    def undo(self) -> None:
        """If someone has wrapped ours since, ours stays, and does nothing while the mode is off."""
        if self._applied is not None:
            owner, original, ours = self._applied
            if getattr(owner, self._name) is ours:
                setattr(owner, self._name, original)
                self._applied = None
