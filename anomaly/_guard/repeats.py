"""Counts faults, and knows when one is so familiar that a replay would teach nothing."""

from collections import Counter
from dataclasses import dataclass

from .._report.data import Report
from ..callbacks._preprocessors import fault_of

# Different faults can look alike to a scan, so replays only thin out, and never stop.
_ALWAYS_REPLAYED = 3
_LONGEST_GAP = 100  # steps between two replays
_REMEMBERED = 64


@dataclass
class _Familiar:
    report: Report  # from the latest replay
    times: int = 1  # in a row that this scan has been put down to that fault


class Repeats:
    """Every rank feeds it the same, so every rank decides alike."""

    def __init__(self) -> None:
        self.occurrences: Counter[str] = Counter()
        self._by_symptoms: dict[int, _Familiar] = {}

    def recall(self, symptoms: int, step: int) -> Report | None:
        familiar = self._by_symptoms.get(symptoms)
        if familiar is None or step - (familiar.report.step or 0) >= _LONGEST_GAP:
            return None
        nth = familiar.times + 1
        if nth <= _ALWAYS_REPLAYED or (nth >= 8 and nth.bit_count() == 1):
            return None
        familiar.times = nth
        return familiar.report

    def learn(self, symptoms: int, report: Report) -> None:
        known = self._by_symptoms.pop(symptoms, None)
        times = known.times if known and fault_of(known.report) == fault_of(report) else 0
        self._by_symptoms[symptoms] = _Familiar(report, times + 1)
        if len(self._by_symptoms) > _REMEMBERED:
            del self._by_symptoms[next(iter(self._by_symptoms))]

    def times_seen(self, report: Report) -> int:
        return self.occurrences[repr(fault_of(report))]

    def count(self, report: Report) -> None:
        self.occurrences[repr(fault_of(report))] += 1
