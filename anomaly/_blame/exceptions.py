"""Whether a non-finite value led to an exception that is not ours.

The message has to be about values, and the value has to be one that the raising code looked at.
A NaN that merely exists somewhere explains no shape error.
"""

import re
from collections.abc import Iterator
from types import TracebackType

from .._frames import is_in_torch, line_of
from .._native.extension import native
from .._native.records import Call, Finding, Stack, Value
from .harm import Verdict, gravest

_ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|infinit[ey]|(non-?|is_?)?finite|isnan|isinf|positive[- ](semi-?)?definite|"
    r"failed to converge|ill-conditioned|invalid values|between 0 and 1|multinomial distribution|"
    r"std >= 0|p_in >= 0|rate >= 0|diverged?)\b",
    re.IGNORECASE,
)
_LINES_BETWEEN_CHECK_AND_RAISE = 12


def verdict_on(error: BaseException) -> Verdict | None:
    if not isinstance(error, Exception) or error.__traceback__ is None:
        return None
    if not _ABOUT_VALUES.search(str(error)) and not isinstance(
        error, AssertionError | FloatingPointError
    ):
        return None
    for value in _values_looked_at(error):
        verdict = gravest([Finding("exception", value)])
        if verdict and (
            verdict.trail.kind == "NaN" or verdict.trail.source not in ("ignored", "constant")
        ):
            return verdict
    return None


def _values_looked_at(error: Exception) -> Iterator[Value]:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last
    raising = Call(last.tb_frame.f_code, last.tb_lasti, None)
    if is_in_torch(raising, "distributions"):
        yield from native.values_in([last.tb_frame.f_locals.get("value")])
    reach = _LINES_BETWEEN_CHECK_AND_RAISE if _ABOUT_VALUES.search(str(error)) else 0
    for _, stack, values, refused in native.inspections():
        if _was_made_for(last, stack, 0 if refused else reach):
            yield from values


def _was_made_for(raising: TracebackType, stack: Stack, reach: int) -> bool:
    return any(
        call.code is raising.tb_frame.f_code and 0 <= raising.tb_lineno - line_of(call) <= reach
        for call in stack
    )
