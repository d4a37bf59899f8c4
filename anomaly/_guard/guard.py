"""Guard: what is done on each step, and about a bad one."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, ParamSpec, Self, TypeVar, get_args

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .. import _torch
from .._blame.exceptions import speaks_of_values
from .._blame.harm import COLLAPSED_SCALE
from .._errors import AnomalyError, AnomalyWarning, keep_report
from .._native.extension import native
from .._report.data import Report
from ..callbacks import LogDirectory
from ..callbacks._base import listed_callables
from ..callbacks._dispatch import CallbackLike, Dispatcher, warn_of_trouble, with_log
from ..callbacks._logdir import PathLike
from ..callbacks._preprocessors import fault_of, is_milestone
from . import bundle, diagnosis
from .history import history_of, new_chronicle
from .inquiry import Inquiry
from .ranks import Ranks
from .recording import Recording, keep_loss
from .repeats import Repeats
from .rerun import rerun
from .watch import WATCHED, Flaw, Watch, Watched
from .weights import StepWitness

P = ParamSpec("P")
T = TypeVar("T")
Policy = Literal["raise", "warn", "skip"]


class Guard:
    """Scans each step before the weights are touched, and traces it again if it has gone bad.

    ```
    loss = guard.run(forward_backward, batch)  # once for each micro-batch
    if guard.check():                          # before clipping
        optimizer.step()
    ```

    Args:
        model: all that the step runs. For several networks, pass an `nn.ModuleList` of them.
        optimizer: one, several or None.
        on_anomaly: "raise" an AnomalyError, "warn" and go ahead, or warn and "skip" the step.
        scaler: the GradScaler, if any. The overflows that it absorbs are no anomaly.
        callbacks: from `anomaly.callbacks`, or functions that take a report.
        logdir: where to write anomalies.jsonl and replay bundles.
        max_skips: how many steps in a row may be skipped. The next bad one raises.
        max_bundles: how many bundles `logdir` may hold.
        process_group: the ranks that check together. By default DDP's, or else all.
    """

    __module__ = "anomaly"

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        *,
        on_anomaly: Policy = "raise",
        scaler: torch.amp.GradScaler | None = None,
        callbacks: Iterable[CallbackLike] = (),
        logdir: PathLike | None = None,
        max_skips: int = 25,
        max_bundles: int = 3,
        process_group: Any = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be an nn.Module, not {type(model).__name__}. Write "
                "Guard(model, optimizer), with several networks in one nn.ModuleList."
            )
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"scaler must be a GradScaler or None, not {scaler!r}.")
        validate_options(on_anomaly, max_skips, max_bundles)
        self._optimizers = _optimizers_in(optimizer)
        callbacks = listed_callables(callbacks, "callbacks")
        self._logdir = None if logdir is None else LogDirectory(logdir).create()

        self.last_report: Report | None = None
        self.step = 0  # the number that the next check goes by

        self._model, self._policy, self._group = model, on_anomaly, process_group
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._max_skips, self._max_bundles = max_skips, max_bundles
        self._skips_in_a_row = 0
        self._must_judge = True  # even a clean scan: there are other ranks, or a bad step to close
        self._ranks: Ranks | None = None  # found at the first step, when there is a process group
        self._watch = Watch(model, self._optimizers)
        self._recording = Recording(self._watch)
        self._chronicle = new_chronicle()
        self._repeats = Repeats()
        self._inquiry = Inquiry(self._watch, self._recording, self._repeats, self._optimizers)
        self._bundled: set[object] = set()

        callbacks = with_log(callbacks, self._logdir)
        self._dispatcher = Dispatcher(
            callbacks, self._logdir, Ranks.of(model, process_group).leader
        )
        self._has_callbacks = bool(callbacks)
        self._dispatcher.start()
        witnesses = list(self._inquiry.witnesses.values())
        self._finish = weakref.finalize(self, _finish, self._dispatcher, witnesses)

    def run(self, forward_backward: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a function that does forward and backward and returns the loss, and records it."""
        if is_dynamo_compiling():
            return self._run_in_compiled_code(forward_backward, *args, **kwargs)
        recording = self._recording
        recording.add(forward_backward, args, kwargs)
        try:
            result = forward_backward(*args, **kwargs)
        except Exception as error:
            self._abandon_step(error)
            raise
        recording.losses.append(native.read_scalar(result) or keep_loss(result))
        return result

    def check(self) -> bool:
        """Whether to go on with this step. Call it on every rank, before clipping."""
        if is_dynamo_compiling():
            return bool(torch.compiler.disable(self.check)())
        recording, step = self._recording, self.step
        try:
            scale = (
                _torch.scale_in_gradients(self._scaler, self._optimizers) if self._scaler else None
            )
            flaws, names, largest = self._watch.scan(recording.losses, scale)
            self._chronicle.append((step, recording.losses, names, largest))
            return self._judge(flaws) if flaws or self._must_judge else True
        finally:
            recording.clear()
            if self._has_callbacks:
                self._dispatcher.step(step)
            self.step = step + 1

    def check_weights(self) -> bool:
        """Whether the weights are fit to save. Call it on every rank, between two steps.

        Since no skip can mend them, spoiled weights raise unless the policy is "warn".
        """
        if not any(self._join().sum(bool(self._watch.scan_weights()))):
            return True
        policy: Policy = "warn" if self._policy == "warn" else "raise"
        if report := self._inquire([], {"parameter"}, policy):
            self._announce(report)
        return report is None

    def state_dict(self) -> dict[str, Any]:
        """The counts and the last report, as plain data for a checkpoint."""
        return {
            "step": self.step,
            "skips_in_a_row": self._skips_in_a_row,
            "occurrences": dict(self._repeats.occurrences),
            "last_report": self.last_report and self.last_report.to_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := self.state_dict().keys() - state.keys():
            raise ValueError(f"This is not from Guard.state_dict(): it lacks {sorted(missing)}.")
        self.last_report = state["last_report"] and Report.from_dict(state["last_report"])
        self.step, self._skips_in_a_row = state["step"], state["skips_in_a_row"]
        self._repeats.occurrences = Counter(state["occurrences"])
        self._must_judge = True

    def close(self) -> None:
        """Finishes the callbacks. Happens by itself when the guard is dropped, or at exit."""
        self._recording.clear()
        self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_in_compiled_code(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """The user's function is to be compiled, and our bookkeeping is not."""
        torch.compiler.disable(self._recording.add)(function, args, kwargs)
        result = function(*args, **kwargs)
        torch.compiler.disable(self._recording.add_result)(result)
        return result

    def _judge(self, seen: list[Flaw]) -> bool:
        flaws, ranks = seen, self._join()
        if seen and self._scaler and self._scaler.get_scale() >= COLLAPSED_SCALE:
            flaws = [flaw for flaw in seen if flaw.victim != "gradient"]
            if not flaws:
                self._chronicle.pop()  # an overflow says nothing of the trend
        victims = _victims_on_any_rank(flaws, ranks)
        if victims and (report := self._inquire(flaws, victims, self._action())):
            self._must_judge = True
            return self._act(report, flaws, victims)
        self._skips_in_a_row = 0
        self._inquiry.let_through = None
        self._must_judge = ranks.size > 1
        return True

    def _join(self) -> Ranks:
        self._ranks = self._ranks or Ranks.of(self._model, self._group)
        return self._ranks

    def _action(self) -> Policy:
        exhausted = self._policy == "skip" and self._skips_in_a_row >= self._max_skips
        return "raise" if exhausted else self._policy

    def _inquire(self, flaws: list[Flaw], victims: set[Watched], action: Policy) -> Report | None:
        return self._inquiry.hold(
            flaws,
            victims,
            self._join(),
            self.step,
            is_first=self._watch.scans <= 1,
            may_recall=action != "raise",
            complete=lambda report: self._complete(report, action),
        )

    def _complete(self, report: Report, action: Policy) -> Report:
        """Runs on the rank where it began, while the others wait, so it must not raise."""
        occurrences = self._repeats.times_seen(report) + 1
        report = replace(report, step=self.step, action=action, occurrences=occurrences)
        if action == "raise" and self._skips_in_a_row and self._action() != self._policy:
            note = (
                f"The {self._skips_in_a_row} steps before this one were all skipped, which is "
                "the limit of max_skips. Too many skips in a row mean that training has stopped."
            )
            report = replace(report, notes=(*report.notes, note))
        try:
            report = replace(report, history=history_of(self._chronicle))
            return self._with_bundle(report)
        except Exception as error:
            warn_of_trouble(f"No bundle was saved: {type(error).__name__}: {error}")
            return report

    def _with_bundle(self, report: Report) -> Report:
        """One for each fault."""
        fault = fault_of(report)
        wanted = self._logdir and self._max_bundles and fault not in self._bundled
        if not wanted or self._recording.obstacle():
            return report
        self._bundled.add(fault)
        assert self._logdir is not None
        roster = self._watch.roster()
        return bundle.save(self._logdir, self._max_bundles, report, self._recording, roster)

    def _act(self, report: Report, flaws: list[Flaw], victims: set[Watched]) -> bool:
        if report.action == "warn":
            for flaw in flaws:
                if flaw.victim == "buffer":
                    self._watch.accept(flaw)
            if "gradient" in victims:
                self._inquiry.let_through = self._inquiry.let_through or report
                self._watch.scan_all_weights_next()
        else:
            self._recording.buffers.restore()
        if report.action == "skip":
            self._skips_in_a_row += 1
            for parameter in self._watch.roster().parameters:
                parameter.grad = None
            self._forget_unscaling()
        self._announce(report)
        return report.action == "warn"

    def _forget_unscaling(self) -> None:
        """With no scaler.update(), the next step could not unscale."""
        if self._scaler:
            _torch.forget_unscaling(self._scaler, self._optimizers)

    def _announce(self, report: Report) -> None:
        self.last_report = report
        self._repeats.count(report)
        self._dispatcher.report(report)
        if report.action == "raise":
            raise AnomalyError(report)
        ranks = self._join()
        if is_milestone(report.occurrences) and ranks.leads:
            if ranks.size > 1:
                warn_of_trouble(str(report))  # a rank that raised alone would hang the others
            else:
                warnings.warn(str(report), AnomalyWarning, stacklevel=5)

    def _abandon_step(self, error: Exception) -> None:
        self._annotate(error)
        self._recording.clear()

    def _annotate(self, error: Exception) -> None:
        """An op may refuse a NaN before any check. With other ranks, a lone replay could hang."""
        recording = self._recording
        if isinstance(error, AnomalyError) or not speaks_of_values(error):
            return
        if self._join().size > 1 or recording.obstacle():
            return
        try:
            outcome = rerun(recording, self._watch, set())
            if outcome.report and type(outcome.error) is type(error):
                report = diagnosis.traced(outcome, recording, self._watch).report
                assert report is not None
                self.last_report = self._complete(report, "raise")
                self._repeats.count(self.last_report)
                recording.buffers.restore()
                keep_report(error, self.last_report)
                error.add_note(f"\n{self.last_report}")
                self._dispatcher.report(self.last_report)
        except Exception as trouble:
            warn_of_trouble(f"The step could not be replayed: {type(trouble).__name__}: {trouble}")


def validate_options(on_anomaly: str, max_skips: int, max_bundles: int) -> None:
    if on_anomaly not in get_args(Policy):
        raise ValueError(f'on_anomaly must be "raise", "warn" or "skip", not {on_anomaly!r}.')
    for name, number in (("max_skips", max_skips), ("max_bundles", max_bundles)):
        if type(number) is not int or number < 0:
            raise ValueError(f"{name} must be a whole number, 0 or more, not {number!r}.")


def _optimizers_in(given: Any) -> list[Optimizer]:
    optimizers = []
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"optimizer must be an Optimizer, a list of them or None, not "
                f"{type(each).__name__}. Write Guard(model, optimizer)."
            )
        inner = getattr(each, "optimizer", None)  # trainers wrap the one that a scaler knows
        optimizers.append(inner if isinstance(inner, Optimizer) else each)
    return optimizers


def _victims_on_any_rank(flaws: list[Flaw], ranks: Ranks) -> set[Watched]:
    mine = {flaw.victim for flaw in flaws}
    counts = ranks.sum(*(victim in mine for victim in WATCHED))
    return {victim for victim, count in zip(WATCHED, counts, strict=True) if count}


def _finish(dispatcher: Dispatcher, witnesses: list[StepWitness]) -> None:
    for witness in witnesses:
        witness.leave()
    dispatcher.finish()
