"""Why an origin made a NaN or Inf, and what to try."""

from dataclasses import replace

from .._report.data import Cause
from .clues import Clues
from .facts import Facts
from .table import RULES

_STILL_IN_BACKWARD = (
    " Masking its result, as with torch.where, is too late: backward still goes through it."
)


def diagnose(clues: Clues) -> Cause | None:
    facts = Facts(clues)
    rule = next((rule for rule in RULES if rule.fits(facts)), None)
    if rule is None:
        return None
    words = facts.words()
    cause = Cause(rule.id, rule.text.format_map(words), rule.fix.format_map(words))
    if clues.phase == "forward" and facts.spared_the_loss:
        return replace(cause, fix=cause.fix + _STILL_IN_BACKWARD)
    return cause
