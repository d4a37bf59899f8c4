"""Runs a saved step again, in any process."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from .._report.data import Origin, Report
from ..callbacks._logdir import PathLike
from . import diagnosis
from .bundle import restore
from .recording import Recording
from .rerun import rerun
from .roster import Roster
from .watch import Watch

_DID_NOT_REPRODUCE = (
    "The fault did not reproduce. It has been mended, or it needs the device, the loss scale or "
    "the release of torch that the bundle was saved with."
)


def replay(bundle: PathLike, model: nn.Module, forward_backward: Callable[..., Any]) -> Report:
    """Loads a bundle's weights into `model`, and traces `forward_backward` on its batches.

    Returns the report of this replay, whose phase is "unknown" if the fault did not come back.
    Raises ValueError if the file is no whole bundle, or if the model does not fit it.
    """
    if not isinstance(model, nn.Module) or not callable(forward_backward):
        raise TypeError(
            "Write replay(bundle, model, forward_backward), with a path, a module and a function."
        )
    path = Path(bundle)
    saved, micro_batches = restore(path, Roster(model, []), forward_backward)
    watch = Watch(model, [])
    recording = Recording(watch)
    recording.load(micro_batches)
    outcome = rerun(recording, watch, {"loss", "gradient", "buffer"})
    report = outcome.report and diagnosis.traced(outcome, recording, watch).report
    if report is None:
        if outcome.error:
            raise outcome.error
        report = Report(Origin("unknown"), saved.harm, notes=(_DID_NOT_REPRODUCE,))
    return replace(
        report, step=saved.step, rank=saved.rank, history=saved.history, bundle=str(path)
    )
