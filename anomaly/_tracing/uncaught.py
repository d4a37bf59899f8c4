"""Adds the report to an exception that a NaN or Inf led to, as it ends a thread or a run."""

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._blame.exceptions import verdict_on
from .._blame.report import Circumstances, build_report
from .._errors import AnomalyError, keep_report, kept_report
from .._frames import frames_of_traceback
from .._report.data import Report
from .patches import Patch
from .policy import scanning_policy
from .steps import steps


def report_on(error: BaseException) -> Report | None:
    report = kept_report(error)
    if report is None and not isinstance(error, AnomalyError) and (verdict := verdict_on(error)):
        report = build_report(verdict, Circumstances(steps.current() or None, type(error).__name__))
        report = replace(report, harm=replace(report.harm, frames=frames_of_traceback(error)))
        keep_report(error, report)
    return report


def annotate(error: BaseException) -> None:
    policy = scanning_policy()
    if policy is None or isinstance(error, AnomalyError) or (report := report_on(error)) is None:
        return
    note = f"\n{report}"
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
        policy.callbacks.report(report)


def _wrap_main_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        try:
            annotate(error)
        finally:
            hook(kind, error, traceback)

    return excepthook


def _wrap_thread_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    def excepthook(failure: threading.ExceptHookArgs) -> None:
        try:
            if failure.exc_value is not None:
                annotate(failure.exc_value)
        finally:
            hook(failure)

    return excepthook


_main, _threads = Patch("excepthook", _wrap_main_hook), Patch("excepthook", _wrap_thread_hook)


def install() -> None:
    _main.apply(sys)
    _threads.apply(threading)


def remove() -> None:
    _main.undo()
    _threads.undo()
