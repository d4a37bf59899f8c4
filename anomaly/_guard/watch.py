"""The scan of each step, and what it knows of values that are non-finite on purpose."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native
from .._report.data import Kind
from .roster import Roster, held_in

Loss = Tensor | float
Watched = Literal["loss", "gradient", "buffer", "parameter"]
WATCHED: tuple[Watched, ...] = ("loss", "gradient", "buffer", "parameter")

# Weights that are spoiled nearly always show in the next loss. For those that do not, each step
# scans one share of them. An optimizer that cannot work shows it at once, so early steps scan all.
_SHARES = 16
_SMALLEST_SHARE = 2**19  # elements
_EARLY_STEPS = 3
# What an optimizer gains is noticed at once, and other changes to the model within so many steps.
_STEPS_BETWEEN_WALKS = 16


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
    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._survey = _native.load().survey
        self.latest_roster: Roster | None = None  # which may be out of date
        self._seen: set[str] = set()
        self._allowed: dict[str, Counts] = {}  # masks and sentinels, by name
        self._sentinels: set[str] = set()  # the buffers known to hold NaN on purpose
        self._weights: list[Tensor] = []
        self._shares: list[list[Tensor]] = []
        self.scans = 0
        self._scan_all_until = _EARLY_STEPS

    def roster(self) -> Roster:
        roster = self.latest_roster
        if roster is None or not roster.is_current():
            roster = self.latest_roster = Roster(self._model, self._optimizers)
            self._enrol(roster)
        return roster

    def scan(
        self, losses: list[Loss | None], gauge: Tensor | None
    ) -> tuple[list[Flaw], list[str], bytes]:
        """One pass and one host read. `gauge` is a number that the caller wants read with it.

        Also gives the parameters' names, and as doubles the largest magnitude in each one's
        gradient, followed by the gauge.
        """
        scans = self.scans = self.scans + 1
        roster = self.latest_roster
        if not (
            roster
            and scans % _STEPS_BETWEEN_WALKS
            and sum(map(len, roster.optimizer_lists)) == roster.optimizer_size
        ):
            roster = self.roster()
        shares = self._shares
        share = self._weights if scans <= self._scan_all_until else shares[scans % len(shares)]
        largest, flawed = self._survey(roster.parameters, (gauge,), losses, roster.slots, share)
        if not (flawed or self._allowed):
            return [], roster.names, largest
        found = _named(flawed, roster, losses, share)
        flaws = self._beyond_allowance(found)
        self._narrow_allowances(roster, found)
        return flaws, roster.names, largest

    def scan_results(self, loss: Loss | None) -> list[Flaw]:
        """What a micro-batch has left behind. For replays, so it learns nothing from it."""
        roster = self.roster()
        _, flawed = self._survey(roster.parameters, (None,), [loss], roster.slots)
        return self._beyond_allowance(_named(flawed, roster, [loss], []))

    def scan_weights(self) -> list[Flaw]:
        roster = self.roster()
        flaws = self.flaws_in("parameter", {roster.name_of[each]: each for each in self._weights})
        if flaws:
            self.scan_all_weights_next()
        return flaws

    def scan_all_weights_next(self) -> None:
        self._scan_all_until = max(self._scan_all_until, self.scans + 1)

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

    def _beyond_allowance(self, found: list[Flaw]) -> list[Flaw]:
        flaws = []
        for flaw in found:
            is_kept = flaw.victim in ("buffer", "parameter")
            allowed = self._allowed.get(flaw.name or "", _NONE) if is_kept else _NONE
            if kind := flaw.counts.beyond(allowed):
                flaws.append(replace(flaw, kind=kind))
        return sorted(flaws, key=lambda flaw: WATCHED.index(flaw.victim))

    def _narrow_allowances(self, roster: Roster, found: list[Flaw]) -> None:
        """A sentinel that has been filled in must not hide a later accident."""
        held = {flaw.name: flaw.counts for flaw in found if flaw.victim == "buffer"}
        for name in self._allowed.keys() & roster.buffer_names:
            pairs = zip(held.get(name, _NONE), self._allowed.pop(name), strict=True)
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

        self._weights = [
            parameter
            for name, parameter in parameters.items()
            if name in roster.optimizer_of or not self._optimizers
        ]
        self._shares = _split(self._weights)


def _named(
    flawed: list[tuple[int, int, int, int]],
    roster: Roster,
    losses: list[Loss | None],
    weights: list[Tensor],
) -> list[Flaw]:
    """Turns positions in a survey into names. Masks and sentinels are still among these."""
    first_loss = len(roster.parameters) + 1  # after the gauge
    first_buffer = first_loss + len(losses)
    first_weight = first_buffer + len(roster.slots)

    def subject_at(index: int) -> tuple[Watched, str | None, Tensor | None]:
        if index >= first_weight:
            weight = weights[index - first_weight]
            return "parameter", roster.name_of[weight], weight
        if index >= first_buffer:
            slot = roster.slots[index - first_buffer]
            return "buffer", slot.name, held_in(slot)
        if index >= first_loss:
            loss = losses[index - first_loss]
            return "loss", None, loss if isinstance(loss, Tensor) else None
        if index < len(roster.parameters):
            return "gradient", roster.names[index], roster.parameters[index].grad
        return "gradient", None, None

    flaws = []
    for index, *numbers in flawed:
        (victim, name, tensor), counts = subject_at(index), Counts(*numbers)
        flaws.append(Flaw(victim, counts.beyond(_NONE) or "NaN", name, tensor, counts))
    return flaws


def _split(weights: list[Tensor]) -> list[list[Tensor]]:
    size = max(_SMALLEST_SHARE, sum(weight.numel() for weight in weights) // _SHARES)
    shares: list[list[Tensor]] = [[]]
    filled = 0
    for weight in weights:
        if filled >= size:
            shares.append([])
            filled = 0
        shares[-1].append(weight)
        filled += weight.numel()
    return shares
