"""The error and the warning that carry a report."""

from typing import Any

from ._report.data import Report


class AnomalyError(RuntimeError):
    """A NaN or Inf was found. `report` says where it began."""

    __module__ = "anomaly"

    def __init__(self, report: Report | str) -> None:
        # Torch's DataLoader and Ray rebuild an error from its text, and then it has no report.
        super().__init__(str(report))
        if isinstance(report, Report):
            self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self)


class AnomalyWarning(RuntimeWarning):
    """What on_anomaly="warn" and "skip" give, and how anomaly tells of its own trouble."""

    __module__ = "anomaly"


def kept_report(error: BaseException) -> Report | None:
    report: Report | None = vars(error).get(_key_for(error))
    return report


def keep_report(error: BaseException, report: Report) -> None:
    """For `explain`, which may be asked long after the ledger has moved on."""
    vars(error)[_key_for(error)] = report


def _key_for(error: BaseException) -> str:
    return "report" if isinstance(error, AnomalyError) else "_anomaly_report"
