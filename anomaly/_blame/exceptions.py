"""Whether a non-finite value led to an exception that is not ours.

The message has to be about values, and the value has to be one that the raising code looked at.
A NaN that merely exists somewhere explains no shape error.
"""

import re
from collections.abc import Iterator
from dis import opmap

from .._frames import is_in_torch, line_of
from .._native.extension import native
from .._native.records import Call, Finding, Stack, Value
from .harm import Verdict, gravest

_ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|infinit[ey]|(non-?|is_?)?finite|isnan|isinf|positive[- ](semi-?)?definite|"
    r"failed to converge|ill-conditioned|invalid values|between 0 and 1|multinomial distribution|"
    r"std >= 0|p_in >= 0|rate >= 0|diverged?|9223372036854775808)\b",
    re.IGNORECASE,
)
_NAN_AS_INDEX = str(-(2**63))
_LINES_BETWEEN_CHECK_AND_RAISE = 12


def speaks_of_values(error: BaseException) -> bool:
    return _ABOUT_VALUES.search(str(error)) is not None


def verdict_on(error: BaseException) -> Verdict | None:
    if not isinstance(error, Exception) or error.__traceback__ is None:
        return None
    if not speaks_of_values(error) and not isinstance(error, AssertionError | FloatingPointError):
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
    if _NAN_AS_INDEX in str(error):  # the cast came earlier, on any line
        yield from (value for _, values in native.inspections() for value in values)
    if raising.code.co_code[raising.offset] == opmap["RAISE_VARARGS"]:
        reach = _LINES_BETWEEN_CHECK_AND_RAISE if speaks_of_values(error) else 0
        for stack, values in native.inspections():
            if any(
                0 <= last.tb_lineno - line_of(call) <= reach for call in _calls_in(stack, raising)
            ):
                yield from values
        return
    for stack, values in native.inspections():
        if any(call.offset == raising.offset for call in _calls_in(stack, raising)):
            yield from values
            return  # Earlier ones are from earlier turns of a loop.


def _calls_in(stack: Stack, raising: Call) -> Iterator[Call]:
    return (call for call in stack if call.code is raising.code)
