"""Marks code that is non-finite on purpose."""

import threading

import torch

from . import _native
from ._decorate import F, decorate


class _Depth(threading.local):
    blocks = 0


_depth = _Depth()


class ignore:
    """Nothing inside is an anomaly, and what it makes counts as made on purpose, like a mask.

    It covers this thread, and the backward functions that the code inside creates. A value that
    gets out and spoils the loss or a gradient is still reported. Use it as a context manager, or as
    a decorator: `@ignore()`. It costs next to nothing while the mode is off.
    """

    def __enter__(self) -> None:
        if not torch.compiler.is_compiling():
            _depth.blocks += 1
            tell_extension()

    def __exit__(self, *error: object) -> None:
        if not torch.compiler.is_compiling():
            _depth.blocks -= 1
            tell_extension()

    def __call__(self, function: F) -> F:
        return decorate(function, lambda: self)


def tell_extension() -> None:
    if native := _native.loaded():
        native.set_ignoring(_depth.blocks > 0)
