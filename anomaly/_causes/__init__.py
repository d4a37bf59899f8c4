"""Why an origin made a NaN or Inf, and what to try."""

from .._report.data import Cause
from .clues import Clues


def diagnose(clues: Clues) -> Cause | None:
    return None
