"""Runs a recorded step again under the tracer, to see where it goes bad."""

from dataclasses import dataclass, field

from .._blame.harm import gravest
from .._blame.places import note_closure
from .._blame.report import Circumstances, build_report
from .._explain import explain
from .._mode import collecting
from .._native.extension import native
from .._native.records import Finding
from .._report.data import Report
from .isolation import isolated
from .recording import MicroBatch, Recording, keep_loss, loss_in
from .surroundings import surroundings_of
from .watch import Flaw, Watch, Watched


@dataclass
class Rerun:
    report: Report | None = None
    micro_batch: int | None = None  # that the report is about
    flaws: list[Flaw] = field(default_factory=list)  # that the whole replay left behind
    error: Exception | None = None


def rerun(recording: Recording, watch: Watch, victims: set[Watched]) -> Rerun:
    """Looks for harm to `victims`. Runs to the end, since other ranks may wait in a collective."""
    note_closure(MicroBatch.run_again)  # a check may be made inside optimizer.step(closure)
    outcome, settled = Rerun(), False
    # Copied before tracing, or the copy would be the first op to read a bad input.
    spares = [micro_batch.spare() for micro_batch in recording.micro_batches]
    with isolated(watch.roster(), surroundings_of(each.function for each in spares)):
        recording.buffers.restore()
        with collecting() as reports:
            for index, micro_batch in enumerate(spares):
                earlier = len(reports)
                try:
                    result = micro_batch.run_again()
                except Exception as error:
                    outcome.error = error
                    if not settled:
                        outcome.report = explain(error) or next(iter(reports[earlier:]), None)
                        outcome.micro_batch = index
                    break
                left = watch.scan_results(keep_loss(result))
                outcome.flaws = [flaw for flaw in left if flaw.victim in victims]
                if settled:
                    continue
                report = _best(reports[earlier:], victims) or _explained(outcome.flaws, result)
                # Harm that leaves nothing behind was mended, or went to another rank's shard.
                if report and (outcome.flaws or not outcome.report):
                    outcome.report, outcome.micro_batch = report, index
                    settled = bool(outcome.flaws)
    return outcome


def _best(reports: list[Report], victims: set[Watched]) -> Report | None:
    order = [victim for victim in ("loss", "gradient", "buffer") if victim in victims]
    return next((r for victim in order for r in reports if r.harm.victim == victim), None)


def _explained(flaws: list[Flaw], result: object) -> Report | None:
    """For harm that the tracer did not judge, such as a loss that backward did not start from."""
    for flaw in flaws:
        tensor = loss_in(result) if flaw.victim == "loss" else flaw.tensor
        findings = (Finding(flaw.victim, value) for value in native.values_in([tensor]))
        if verdict := gravest(findings):
            return build_report(verdict, Circumstances(name=flaw.name))
    return None
