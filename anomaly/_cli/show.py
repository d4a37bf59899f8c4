"""`anomaly show`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from .._report import html, text
from .._report.data import Report
from .._report.log import Log, parse_log
from ..callbacks._outputs import LOG_NAME
from .terminal import CommandError, complain, wants_colour, write

_MAX_COMPLAINTS = 10
_ZIP = b"PK\x03\x04"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a log, a log directory or a bundle; - for standard input"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one line of JSON for each report")
    form.add_argument("--html", action="store_true", help="print one self-contained page")


def show(arguments: Namespace) -> int:
    """Print stored reports."""
    try:
        source, log = _read(arguments.path)
    except OSError as error:
        raise CommandError(
            f"cannot read {error.filename or arguments.path}: {error.strerror}. "
            "Give a log, a log directory or a bundle."
        ) from None
    write(_format(log.reports, arguments))
    # Last, where they cannot scroll out of sight.
    for damage in log.damage[:_MAX_COMPLAINTS]:
        complain(f"{source}, line {damage.line} is left out: {damage.problem}")
    if len(log.damage) > _MAX_COMPLAINTS:
        complain(f"{len(log.damage) - _MAX_COMPLAINTS} more parts of {source} are left out")
    if not log.reports and not log.damage:
        complain(f"{source} holds no reports")
    return int(any(not (damage.cut_short and log.reports) for damage in log.damage))


def _read(argument: str) -> tuple[str, Log]:
    if argument == "-":
        return "standard input", parse_log(sys.stdin.buffer.read())
    path = Path(argument).expanduser()
    if path.is_dir():
        if not (path / LOG_NAME).exists():
            if below := sorted([*path.glob(f"*/{LOG_NAME}"), *path.glob(f"*/*/{LOG_NAME}")]):
                choices = "".join(f"\n  {log}" for log in below)
                raise CommandError(f"{path} has no {LOG_NAME}. Name one of these:{choices}")
            return str(path), Log()
        path /= LOG_NAME
    with path.open("rb") as file:  # only once, since it may be a pipe
        start = file.read(len(_ZIP))
        if start != _ZIP and path.suffix != ".pt":
            return str(path), parse_log(start + file.read())
    return str(path), Log([_bundled_report(path)])


def _bundled_report(path: Path) -> Report:
    from .._guard.bundle import load_report

    try:
        return load_report(path)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _format(reports: list[Report], arguments: Namespace) -> str:
    if arguments.json:
        return "".join(f"{json.dumps(report.to_dict())}\n" for report in reports)
    if arguments.html:
        return html.page(reports)
    return "\n".join(f"{text.render(report, wants_colour())}\n" for report in reports)
