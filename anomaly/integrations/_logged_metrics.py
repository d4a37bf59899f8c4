"""Takes back what a skipped step gave to Lightning's `self.log` and to torchmetrics.

Lightning has no public way to do that. tests/integrations/test_lightning.py pins what is used here.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

_LARGEST_STATE = 2**14  # elements; larger ones are counts, which a NaN cannot spoil


class LoggedMetrics:
    """The metrics as they are when this is made."""

    def __init__(self, trainer: Any, metrics: Iterable[Any]) -> None:
        self._results = trainer._results
        self._latest = trainer._logger_connector._callback_metrics
        self._latest_before = dict(self._latest)
        # Lightning's own sums are replaced on each update, while torchmetrics adds in place.
        self._sums = {key: vars(result).copy() for key, result in self._results.items()}
        self._states = [
            (metric, {name: _mark(state) for name, state in states.items()})
            for metric in metrics
            if all(map(_is_small, (states := metric.metric_state).values()))
        ]

    def restore(self) -> None:
        for key in list(self._results):
            if key in self._sums:
                vars(self._results[key]).update(self._sums[key])
            else:
                del self._results[key]
        for name, value in list(self._latest.items()):
            if isinstance(value, Tensor) and not value.isfinite().all():
                del self._latest[name]
                if name in self._latest_before:
                    self._latest[name] = self._latest_before[name]
        for metric, states in self._states:
            for name, mark in states.items():
                setattr(metric, name, getattr(metric, name)[:mark] if type(mark) is int else mark)


def _mark(state: Tensor | list[Tensor]) -> Tensor | int:
    return state.detach().clone() if isinstance(state, Tensor) else len(state)


def _is_small(state: Any) -> bool:
    return isinstance(state, list) or (
        isinstance(state, Tensor) and state.numel() <= _LARGEST_STATE
    )
