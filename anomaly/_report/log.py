"""Reads a log, as it may be after a kill, a copy through Windows or a careless `cat`."""

import json
import re
from dataclasses import dataclass, field

from .data import Report

# Each of several joined logs may bring a byte order mark, and a crash can leave a tail of zeros.
_FILLER = re.compile(r"[\s\ufeff\0\x1a]*")
# Inside a JSON string the quotes would be escaped, so this never matches in the midst of a report.
_NEXT_REPORT = re.compile(r'\{\s*"format"\s*:|^\{', re.MULTILINE)


@dataclass(frozen=True)
class Damage:
    line: int
    problem: str
    cut_short: bool = False  # the start of a report, as a writer leaves it when killed


@dataclass
class Log:
    reports: list[Report] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)


def parse_log(content: bytes) -> Log:
    """Gives every report that is whole, and names the line of each stretch that is not."""
    text = re.sub(r"\r+\n?", "\n", content.decode(json.detect_encoding(content), "replace"))
    log, decoder = Log(), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while True:
        previous, start = start, _skip_filler(text, end)
        if start == len(text):
            return log
        line += text.count("\n", previous, start)
        try:
            data, end = decoder.raw_decode(text, start)
            if not isinstance(data, dict | list):
                raise ValueError("a line of other text that starts with a number, say")
        except (ValueError, RecursionError):
            following = _NEXT_REPORT.search(text, start + 1)
            end = following.start() if following else len(text)
            log.damage.append(_describe(text[start:end], line))
            continue
        for item in data if isinstance(data, list) else [data]:
            try:
                log.reports.append(Report.from_dict(item))
            except ValueError as error:
                log.damage.append(Damage(line, str(error)))


def _skip_filler(text: str, position: int) -> int:
    filler = _FILLER.match(text, position)
    return filler.end() if filler else position


def _describe(stretch: str, line: int) -> Damage:
    stretch = stretch.rstrip("\0\x1a\ufeff \t\n")
    if stretch.startswith("{"):
        try:
            json.loads(stretch)
        except json.JSONDecodeError as error:
            rest = stretch[error.pos :]
            if error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]*", rest):
                return Damage(line, "this report was cut short", cut_short=True)
            return Damage(line + error.lineno - 1, f"this is not valid JSON at {rest[:30]!r}")
        except (ValueError, RecursionError):
            pass
    more = stretch.count("\n")
    lines = f", nor is what follows to line {line + more}" if more else ""
    return Damage(line, f"{stretch[:30]!r} is not a report in JSON{lines}")
