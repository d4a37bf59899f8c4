"""Asks where a tensor's NaN or Inf came from, or what led to an exception."""

import torch

from . import _native
from ._errors import kept_report
from ._report.data import Report


def explain(subject: torch.Tensor | BaseException, /) -> Report | None:
    """The report on a non-finite tensor, or on an exception that such a value led to.

    None if the tensor is finite, or if the exception has nothing to do with NaN or Inf. The origin
    is known only if the tensor was computed while the mode was on.
    """
    if isinstance(subject, torch.Tensor):
        return _explain_tensor(subject)
    if isinstance(subject, BaseException):
        return _explain_exception(subject)
    raise TypeError(f"explain takes a tensor or an exception, not {type(subject).__name__}.")


def _explain_tensor(tensor: torch.Tensor) -> Report | None:
    from ._blame.harm import gravest
    from ._blame.report import Circumstances, build_report
    from ._native.extension import native
    from ._native.records import Finding

    verdict = gravest(Finding("tensor", value) for value in native.values_in([tensor]))
    return build_report(verdict, Circumstances()) if verdict else None


def _explain_exception(error: BaseException | None) -> Report | None:
    """Frameworks wrap what they catch, so its causes are asked too."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if report := _report_on(error):
            return report
        error = error.__cause__
    return None


def _report_on(error: BaseException) -> Report | None:
    kept = kept_report(error)
    if kept or not _native.loaded():
        return kept
    from ._tracing.uncaught import report_on

    return report_on(error)
