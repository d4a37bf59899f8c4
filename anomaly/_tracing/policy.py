"""What becomes of an anomaly under the options in force: an error, a warning, callbacks."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

from .._blame.harm import Verdict, gravest
from .._blame.places import place_of
from .._blame.report import Circumstances, build_report
from .._errors import AnomalyError, AnomalyWarning
from .._frames import user_frame_of
from .._native.extension import native
from .._native.records import Finding
from .._options import Options
from .._report.data import Report, user_frame
from ..callbacks._dispatch import Dispatcher, warn_of_trouble
from .steps import steps


class Policy:
    def __init__(self, options: Options, collected: list[Report] | None = None) -> None:
        self.options = options
        self.collected = collected  # if given, reports go there and nowhere else
        self.callbacks = Dispatcher(options.callbacks)
        self._occurrences: Counter[Hashable] = Counter()

    def judge(
        self, findings: Iterable[Finding], circumstances: Circumstances | None = None
    ) -> None:
        if verdict := gravest(findings, self.options.check_inf):
            self.deliver(verdict, circumstances or Circumstances(steps.current()))

    def deliver(self, verdict: Verdict, circumstances: Circumstances) -> None:
        if native.is_ignoring():
            return
        if self.collected is not None:
            self.collected.append(build_report(verdict, circumstances))
            return
        fault = _fault_of(verdict)
        self._occurrences[fault] += 1
        occurrences, action = self._occurrences[fault], self.options.on_anomaly
        if action == "warn" and occurrences > 1 and not self.options.callbacks:
            return
        report = replace(
            build_report(verdict, circumstances), action=action, occurrences=occurrences
        )
        self.callbacks.report(report)
        if action == "raise":
            raise AnomalyError(report)
        if occurrences == 1:
            _warn(report)


def _fault_of(verdict: Verdict) -> Hashable:
    """Equal for repeats of one fault. Harm is news even after a harmless NaN from the same line."""
    trail = verdict.trail
    site = trail.origin.site if trail.origin else trail.writer
    where = site and (site.name, user_frame_of(place_of(site).stack))
    return where, verdict.finding.victim == "function"


def _warn(report: Report) -> None:
    frame = user_frame(report.harm.frames)
    file, line = (frame.file, frame.line) if frame else ("<unknown>", 0)
    warnings.warn_explicit(str(report), AnomalyWarning, file, line)


class _InForce:
    policy: Policy | None = None


in_force = _InForce()


def scanning_policy() -> Policy | None:
    policy = in_force.policy
    return policy if policy and policy.options.check_nan else None


_told: set[str] = set()


def tell_of_own_failure() -> None:
    if (failure := native.take_failure()) and failure not in _told:
        _told.add(failure)
        warn_of_trouble(
            "anomaly could not trace an op, so it may miss a fault or name the wrong line. Your "
            f"results are not affected. Please report this: {failure}"
        )
