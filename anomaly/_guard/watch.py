"""The scan of each step, and what it knows of values that are non-finite on purpose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native
from .._report.data import Kind
from .roster import Roster

Loss = Tensor | float
Watched = Literal["loss", "gradient", "buffer", "parameter"]
WATCHED: tuple[Watched, ...] = ("loss", "gradient", "buffer", "parameter")

# Weights that are spoiled nearly always show in the next loss. For those that do not, each step
# scans one share of them. An optimizer that cannot work shows it at once, so early steps scan all.
_SHARES = 16
_SMALLEST_SHARE = 2**19  # elements
_EARLY_STEPS = 3


class Counts(NamedTuple):
    nan: float = 0
    positive_inf: float = 0
    negative_inf: float = 0

    def beyond(self, allowed: "Counts") -> Kind | None:
        kinds: tuple[Kind, ...] = ("NaN", "+Inf", "-Inf")
        return next(
            (k for k, n, limit in zip(kinds, self, allowed, strict=True) if n > limit), None
        )


_NONE = Counts()


@dataclass(frozen=True)
class Flaw:
    victim: Watched
    kind: Kind
    name: str | None = None
    tensor: Tensor | None = None
    counts: Counts = _NONE


class Watch:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._survey = _native.load().survey
        self.latest_roster: Roster | None = None  # which may be out of date
        self._seen: set[str] = set()
        self._allowed: dict[str, Counts] = {}  # masks and sentinels, by name
        self._sentinels: set[str] = set()  # the buffers known to hold NaN on purpose
        self._weights: dict[str, Tensor] = {}
        self._shares: list[dict[str, Tensor]] = []
        self._scans = 0
        self._scan_all_until = _EARLY_STEPS

    def roster(self) -> Roster:
        roster = self.latest_roster
        if roster is None or not roster.is_current():
            roster = self.latest_roster = Roster(self._model, self._optimizers)
            self._enrol(roster)
        return roster

    def scan(self, losses: list[Loss], gauge: Tensor | None) -> tuple[list[Flaw], list[str], bytes]:
        """One pass and one host read. `gauge` is a number that the caller wants read with it.

        Also gives the parameters' names, and as doubles the largest magnitude in each one's
        gradient, followed by the gauge.
        """
        roster = self.roster()
        scans = self._scans = self._scans + 1
        shares = self._shares
        weights = self._weights if scans <= self._scan_all_until else shares[scans % len(shares)]
        return self._scan(roster, losses, weights, gauge)

    def scan_results(self, loss: Loss | None) -> list[Flaw]:
        """What a micro-batch has left behind. For replays, so it learns nothing from it."""
        allowed = dict(self._allowed)
        try:
            return self._scan(self.roster(), [] if loss is None else [loss], {}, None)[0]
        finally:
            self._allowed = allowed

    def scan_weights(self) -> list[Flaw]:
        self.roster()
        flaws = self.flaws_in("parameter", self._weights)
        if flaws:
            self.scan_all_weights_next()
        return flaws

    def scan_all_weights_next(self) -> None:
        self._scan_all_until = max(self._scan_all_until, self._scans + 1)

    def flaws_in(self, victim: Watched, tensors: dict[str, Tensor]) -> list[Flaw]:
        return [
            Flaw(victim, kind, name, tensors[name], counts)
            for name, counts in self._count(tensors).items()
            if (kind := counts.beyond(self._allowed.get(name, _NONE)))
        ]

    def could_be_deliberate(self, flaw: Flaw) -> bool:
        return flaw.kind != "NaN" or flaw.name in self._sentinels

    def accept(self, flaw: Flaw) -> None:
        """What the tensor holds now is no news any more."""
        self._allowed[flaw.name or ""] = flaw.counts

    def pardon(self, flaw: Flaw) -> None:
        """The tensor holds these kinds on purpose, in any number."""
        name = flaw.name or ""
        pairs = zip(flaw.counts, self._allowed.get(name, _NONE), strict=True)
        self._allowed[name] = Counts(*(math.inf if count else was for count, was in pairs))

    def _scan(
        self, roster: Roster, losses: list[Loss], weights: dict[str, Tensor], gauge: Tensor | None
    ) -> tuple[list[Flaw], list[str], bytes]:
        buffers = roster.buffers() if roster.slots else {}
        others = [gauge, *losses, *buffers.values(), *weights.values()]
        largest, flawed = self._survey(roster.parameters, others)
        if not (flawed or self._allowed):
            return [], roster.names, largest

        subjects: list[tuple[Watched, str | None, Loss | None]] = [
            *(("gradient", name, None) for name in roster.names),
            ("gradient", None, gauge),
            *(("loss", None, loss) for loss in losses),
            *(("buffer", name, tensor) for name, tensor in buffers.items()),
            *(("parameter", name, tensor) for name, tensor in weights.items()),
        ]
        flaws, held = [], dict.fromkeys(buffers.keys() & self._allowed.keys(), _NONE)
        for index, *numbers in flawed:
            (victim, name, value), counts, allowed = subjects[index], Counts(*numbers), _NONE
            if index < len(roster.parameters):
                value = roster.parameters[index].grad
            elif name is not None:
                allowed = self._allowed.get(name, _NONE)
            if name in held and victim == "buffer":
                held[name] = counts
            if kind := counts.beyond(allowed):
                tensor = value if isinstance(value, Tensor) else None
                flaws.append(Flaw(victim, kind, name, tensor, counts))
        self._narrow_allowances(held)
        flaws.sort(key=lambda flaw: WATCHED.index(flaw.victim))
        return flaws, roster.names, largest

    def _narrow_allowances(self, held: dict[str, Counts]) -> None:
        """A sentinel that has been filled in must not hide a later accident."""
        for name, counts in held.items():
            pairs = zip(counts, self._allowed.pop(name), strict=True)
            left = Counts(*(was if was == math.inf else min(count, was) for count, was in pairs))
            if any(left):
                self._allowed[name] = left

    def _count(self, tensors: dict[str, Tensor]) -> dict[str, Counts]:
        """Only for those that are not finite."""
        names = list(tensors)
        _, flawed = self._survey([], list(tensors.values()))
        return {names[index]: Counts(*numbers) for index, *numbers in flawed}

    def _enrol(self, roster: Roster) -> None:
        """What a tensor holds when it is first seen is taken to be on purpose."""
        parameters = dict(zip(roster.names, roster.parameters, strict=True))
        buffers = roster.buffers()
        new = {name: t for name, t in (parameters | buffers).items() if name not in self._seen}
        self._seen.update(new)
        found = self._count(new)
        self._allowed |= found
        self._sentinels |= {name for name in found.keys() & buffers.keys() if found[name].nan}

        self._weights = {
            name: parameter
            for name, parameter in parameters.items()
            if name in roster.optimizer_of or not self._optimizers
        }
        self._shares = _split(self._weights)


def _split(weights: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    size = max(_SMALLEST_SHARE, sum(weight.numel() for weight in weights.values()) // _SHARES)
    shares: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, weight in weights.items():
        if filled >= size:
            shares.append({})
            filled = 0
        shares[-1][name] = weight
        filled += weight.numel()
    return shares
