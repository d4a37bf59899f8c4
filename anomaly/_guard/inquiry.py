"""The bad path of a check: all ranks look into a step together, and end with one report."""

import math
import zlib
from array import array
from collections.abc import Callable
from dataclasses import replace

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._native.extension import native
from .._report.data import Report
from . import diagnosis
from .diagnosis import Account, Evidence
from .ranks import Ranks
from .recording import MicroBatch, Recording
from .repeats import Repeats
from .rerun import Rerun, rerun
from .watch import Counts, Flaw, Watch, Watched
from .weights import StepWitness

_NOTHING = Account(Evidence.NOTHING)
_RANKS_SHOWN = 8


class Inquiry:
    """Whether a collective is entered depends only on what all ranks have agreed on."""

    def __init__(
        self, watch: Watch, recording: Recording, repeats: Repeats, optimizers: list[Optimizer]
    ) -> None:
        self._watch, self._recording, self._repeats = watch, recording, repeats
        self.witnesses = {id(optimizer): StepWitness(optimizer) for optimizer in optimizers}
        self.let_through: Report | None = None  # whose gradients went on to the optimizer

    def hold(
        self,
        flaws: list[Flaw],
        victims: set[Watched],
        ranks: Ranks,
        step: int,
        *,
        is_first: bool,
        may_recall: bool,
        complete: Callable[[Report], Report],
    ) -> Report | None:
        """None if all was on purpose. `complete` runs on the one rank whose report is chosen."""
        flaws, outside = self._sort_out(flaws)
        spoiled = self._spoiled(flaws, outside)
        obstacle = self._obstacle(is_first)
        symptoms, any_spoiled, any_obstacle, any_flaw = ranks.sum(
            self._symptoms(flaws, ranks), bool(spoiled.report), bool(obstacle), bool(flaws)
        )
        if not any_spoiled:
            self.let_through = None
        known, replayed = None, False
        if any_spoiled:
            account = spoiled
        elif not any_flaw:
            account = _NOTHING
        elif known := (self._repeats.recall(symptoms, step) if may_recall else None):
            account = _recalled(known, ranks)
        elif any_obstacle:
            reason = obstacle or "another rank could not replay it"
            account = diagnosis.untraced(flaws, reason) if flaws else _NOTHING
        else:
            account, replayed = self._replay(flaws, victims), True
        if outside and account.report is None and not (any_spoiled or known):
            account = diagnosis.written_from_outside(outside[0])

        report = _elect(account, ranks, complete)
        if report and replayed:
            self._repeats.learn(symptoms, report)
        return report

    def _sort_out(self, flaws: list[Flaw]) -> tuple[list[Flaw], list[Flaw]]:
        """What the step did, and the weights and buffers that were bad before it."""
        watch = self._watch
        before = watch.flaws_in("buffer", self._recording.buffers.values())
        already = {flaw.name: flaw.counts for flaw in before}
        made, outside = [], watch.scan_weights()
        for flaw in flaws:
            if flaw.victim == "buffer" and not _is_new(flaw, already, self._recording):
                watch.accept(flaw)  # no skip can mend it, so it is told only once
                if not watch.could_be_deliberate(flaw):
                    outside.append(flaw)
            elif flaw.victim != "parameter":
                made.append(flaw)
        return made, outside

    def _spoiled(self, flaws: list[Flaw], outside: list[Flaw]) -> Account:
        """Blames an optimizer step if it can. Drops masks that were written by hand."""
        weights = [flaw for flaw in outside if flaw.victim == "parameter"]
        if weights and (earlier := self.let_through):
            note = f"The weights have been spoiled since step {earlier.step}, which went ahead."
            return Account(Evidence.MADE_LATER, replace(earlier, notes=(*earlier.notes, note)))
        roster = self._watch.roster()
        for flaw in weights:
            witness = self.witnesses.get(id(roster.optimizer_of.get(flaw.name or "")))
            if witness and (report := witness.report(flaw, roster.modules[""])):
                notes = (diagnosis.what_the_scan_saw([*flaws, *weights]), *report.notes)
                return Account(Evidence.MADE_LATER, replace(report, notes=notes))
            if self._watch.could_be_deliberate(flaw):
                self._watch.accept(flaw)
                outside[:] = [other for other in outside if other is not flaw]
        return _NOTHING

    def _obstacle(self, is_first: bool) -> str | None:
        modules = self._watch.roster().modules.values()
        if is_first and any(
            isinstance(m, DistributedDataParallel) and m.static_graph for m in modules
        ):
            return "DDP was still recording its static graph, and would have counted a replay"
        return self._recording.obstacle()

    def _symptoms(self, flaws: list[Flaw], ranks: Ranks) -> int:
        """Equal for two steps only if neither the scan nor the look of the batches differs."""
        seen = [(flaw.victim, flaw.name, flaw.kind) for flaw in flaws]
        looks = sorted({ascii(_look_of(each)) for each in self._recording.micro_batches})
        return zlib.crc32(ascii((ranks.rank, seen, looks)).encode())

    def _replay(self, flaws: list[Flaw], victims: set[Watched]) -> Account:
        try:
            outcome = rerun(self._recording, self._watch, victims)
            if outcome.report:
                return diagnosis.traced(outcome, self._recording, self._watch)
        except Exception as error:  # our own failure must not hide the anomaly
            outcome = Rerun(error=error)
        flaws = self._without_deliberate(flaws, outcome) if victims == {"buffer"} else flaws
        if not flaws:
            return _NOTHING
        if failure := outcome.error:
            return diagnosis.untraced(
                flaws, f"the replay raised {type(failure).__name__}: {failure}"
            )
        return diagnosis.untraced(flaws, None)

    def _without_deliberate(self, flaws: list[Flaw], outcome: Rerun) -> list[Flaw]:
        """The tracer saw no accident, so what the replay wrote again is meant to be there."""
        again = {flaw.name for flaw in outcome.flaws}
        left = []
        for flaw in flaws:
            if flaw.name in again or self._watch.could_be_deliberate(flaw):
                self._watch.pardon(flaw)
            else:
                left.append(flaw)
        return left


def _look_of(micro_batch: MicroBatch) -> object:
    """Its switches, and each tensor's order of magnitude, or NaN or Inf."""
    arguments = (*micro_batch.args, *micro_batch.kwargs.values())
    switches = [each for each in arguments if isinstance(each, str | bool | None)]
    largest = array("d", native.survey([], micro_batch.tensors())[0])
    return switches, [int(math.log10(each)) if 0 < each < math.inf else each for each in largest]


def _is_new(flaw: Flaw, already: dict[str | None, Counts], recording: Recording) -> bool:
    if not recording.micro_batches:
        return False
    return flaw.counts.beyond(already.get(flaw.name, Counts())) is not None


def _recalled(known: Report, ranks: Ranks) -> Account:
    if not (ranks.leads if known.rank is None else known.rank == ranks.rank):
        return _NOTHING
    note = (
        f"This step was not replayed. The scan saw the same as at step {known.step}, "
        "and the origin and its values are that step's."
    )
    report = replace(known, notes=(*known.notes, note), sample=None, micro_batch=None)
    return Account(Evidence.MADE_LATER, report)


def _elect(account: Account, ranks: Ranks, complete: Callable[[Report], Report]) -> Report | None:
    evidence = ranks.gather(account.evidence)
    best = Evidence(min(evidence.values()))
    if best == Evidence.NOTHING:
        return None
    chosen, *others = (rank for rank, each in evidence.items() if each == best)
    report = account.report if chosen == ranks.rank else None
    if report and report.step is None:  # and so it is not an earlier step's, which has its rank
        report = replace(report, rank=None if others and best.may_have_spread() else chosen)
        if others and not best.may_have_spread():
            listed = ", ".join(map(str, others[:_RANKS_SHOWN])) + ", ..." * (
                len(others) > _RANKS_SHOWN
            )
            note = f"The step went bad of itself on {len(others) + 1} ranks, also on {listed}."
            report = replace(report, notes=(*report.notes, note))
    return ranks.share(report and complete(report), chosen)
