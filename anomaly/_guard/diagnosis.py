"""From what one rank's scan saw to that rank's account of it."""

from dataclasses import dataclass, replace
from enum import IntEnum

from .._facts import tensor_facts
from .._report.data import Harm, Origin, Report
from .ranks import is_distributed
from .recording import Recording
from .rerun import Rerun
from .samples import guilty_sample, non_finite
from .watch import WATCHED, Flaw, Watch

_NAMES_SHOWN = 3
_DID_NOT_REPRODUCE = (
    "The fault did not reproduce: a replay of the step came out clean. Suspect a flaky kernel or "
    "device, state that the step reads from outside the model and its batch, or a change to the "
    "gradients outside guard.run(). Compiled code is replayed eagerly, with other rounding and "
    "other dropout masks."
)


class Evidence(IntEnum):
    """How surely a fault began on this rank, rather than came to it. The lowest wins."""

    IN_THE_BATCH = 0
    MADE_IN_FORWARD = 1
    MADE_LATER = 2
    IN_THE_MODEL = 3
    FROM_OUTSIDE = 4
    SEEN_IN_THE_LOSS = 5
    SEEN = 6
    RECEIVED = 7
    NOTHING = 8

    def may_have_spread(self) -> bool:
        """Whether ranks can have this alike only because a collective joins them."""
        return self >= Evidence.FROM_OUTSIDE


@dataclass(frozen=True)
class Account:
    evidence: Evidence
    report: Report | None = None


def traced(outcome: Rerun, recording: Recording, watch: Watch) -> Account:
    report, index = outcome.report, outcome.micro_batch
    assert report is not None
    assert index is not None
    origin, batch = report.origin, recording.micro_batches[index].tensors()
    if origin.phase == "unknown" or (report.rank is None and is_distributed()):
        evidence = Evidence.RECEIVED  # the tracer names no rank for what a collective brought
    elif origin.phase == "input" and origin.name:
        evidence = Evidence.IN_THE_MODEL
    elif origin.phase == "input":
        evidence = Evidence.IN_THE_BATCH if non_finite(batch) else Evidence.FROM_OUTSIDE
    else:
        evidence = Evidence.MADE_IN_FORWARD if origin.phase == "forward" else Evidence.MADE_LATER
    report = replace(
        report,
        step=None,
        micro_batch=index if len(recording.micro_batches) > 1 else None,
        sample=guilty_sample(origin, batch, watch.roster().parameters),
    )
    return Account(evidence, report)


def untraced(flaws: list[Flaw], reason: str | None) -> Account:
    """`reason` says why there was no whole replay, if there was none."""
    flaw = flaws[0]
    why = f"The origin is unknown because {reason}." if reason else _DID_NOT_REPRODUCE
    report = Report(Origin("unknown"), _harm(flaw), notes=(why, what_the_scan_saw(flaws)))
    return Account(Evidence.SEEN_IN_THE_LOSS if flaw.victim == "loss" else Evidence.SEEN, report)


def written_from_outside(flaw: Flaw) -> Account:
    harm = _harm(flaw)
    origin = Origin("input", kind=flaw.kind, tensor=harm.tensor, name=flaw.name)
    note = (
        f"{flaw.name} was finite at an earlier check, and was written between two guarded steps: "
        "by loading a checkpoint, say, or by a forward pass outside guard.run()."
    )
    return Account(Evidence.IN_THE_MODEL, Report(origin, harm, notes=(note,)))


def what_the_scan_saw(flaws: list[Flaw]) -> str:
    parts = []
    for victim in WATCHED:
        found = [flaw for flaw in flaws if flaw.victim == victim]
        kinds = " and ".join(dict.fromkeys(flaw.kind for flaw in found))
        names = [flaw.name for flaw in found if flaw.name]
        listed = ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
        if len(names) > 1:
            parts.append(f"{kinds} in {len(names)} {victim}s ({listed})")
        elif found:
            parts.append(f"{kinds} in the {victim}{listed and f' ({listed})'}")
    return f"The scan saw {'; '.join(parts)}."


def _harm(flaw: Flaw) -> Harm:
    facts = None if flaw.tensor is None else tensor_facts(flaw.tensor)
    return Harm(flaw.victim, flaw.kind, flaw.name, tensor=facts)
