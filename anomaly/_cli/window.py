"""Keeps the mode on for a range of optimizer steps only."""

import atexit
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from .. import _native, _torch
from .._mode import count_steps_from, detect_anomaly
from .._report.wording import plural
from .terminal import complain


class Window:
    def __init__(self, start: int, stop: int | None, options: dict[str, Any]) -> None:
        self._start, self._stop = start, stop
        self._mode = detect_anomaly(**options)
        self._opened = self._closed = False
        self._taken: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._finished = 0  # steps
        self._depth = 0  # a step may call its parent class's, or another optimizer's

    def watch(self) -> None:
        _native.load()  # a build that fails must not wait hours to say so
        # A step hook will not do: the mode adds and removes hooks, which torch is then iterating
        # over, and it has to outlast those of the window's last step.
        _torch.wrap_future_steps(self._counted)
        atexit.register(self._tell_if_never_opened)
        self._switch()

    def _counted(self, step: Callable[..., Any]) -> Callable[..., Any]:
        count = torch.compiler.disable(self._count)

        @wraps(step)
        def counted_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self._depth -= 1
            if not self._depth:
                count(optimizer)
            return result

        return counted_step

    def _count(self, optimizer: Optimizer) -> None:
        self._taken[optimizer] = self._taken.get(optimizer, 0) + 1
        most = max(self._taken.values())
        # Optimizers that take turns, as in a GAN, share a step, which ends with the last of them.
        self._finished = max(self._finished, most - (most - 1 in self._taken.values()))
        self._switch()

    def _switch(self) -> None:
        if not self._opened:
            if self._finished >= self._start:
                self._opened = True
                self._mode.__enter__()
                count_steps_from(self._finished)
        elif not self._closed and self._stop is not None and self._finished >= self._stop:
            self._closed = True
            self._mode.__exit__(None, None, None)

    def _tell_if_never_opened(self) -> None:
        if not self._opened:
            complain(
                f"nothing was traced: the program took {plural(self._finished, 'optimizer step')}, "
                f"and --steps starts at {self._start}."
            )
