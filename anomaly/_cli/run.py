"""`anomaly run`."""

import argparse
import re
from pathlib import Path
from typing import Any, NamedTuple

from . import program
from .terminal import CommandError

_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


class Steps(NamedTuple):
    start: int
    stop: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [options] SCRIPT [ARGS ...]\n       %(prog)s [options] -m MODULE [ARGS ...]"
    )
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add(
        "--raise-on",
        choices=("backward", "harm", "any"),
        default="backward",
        help="what counts as an anomaly (default: backward)",
    )
    add(
        "--on-anomaly",
        choices=("raise", "warn"),
        default="raise",
        help="stop the program, or report and go on (default: raise)",
    )
    add("--no-check-inf", dest="check_inf", action="store_false", help="look for NaN only")
    add("--logdir", metavar="DIR", help="also append each report to DIR/anomalies.jsonl")
    add(
        "--steps",
        metavar="A:B",
        type=_parse_steps,
        help="trace only optimizer steps A to B - 1, counted from 0; either may be left out",
    )
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    """Run an unchanged Python program under the detector."""
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    _check_program(words, arguments.is_module)
    _trace(arguments.steps, _options(arguments))
    try:
        (program.run_module if arguments.is_module else program.run_script)(words[0], words[1:])
    except BaseException:
        program.hide_our_frames()
        raise
    return 0


def _parse_steps(text: str) -> Steps:
    if match := re.fullmatch(r"(\d*):(\d*)", text):
        steps = Steps(int(match[1] or 0), int(match[2]) if match[2] else None)
        if steps.stop is None or steps.start < steps.stop:
            return steps
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a range with a step in it. As in a slice, 400:420 is steps 400 to 419, "
        "400: is all from 400 on, and 412:413 is step 412 alone."
    )


def _check_program(words: list[str], is_module: bool) -> None:
    if not words:
        raise CommandError(
            "name what to run: anomaly run train.py, or anomaly run -m package.train"
        )
    name = words[0]
    if Path(name).name in _LAUNCHERS:
        raise CommandError(
            "this would trace the launcher and not its workers. "
            "Turn it around: torchrun [its options] -m anomaly run train.py"
        )
    if is_module:
        return
    if re.fullmatch(r"python[\d.]*", Path(name).name):
        raise CommandError(f"leave out {name}: anomaly run {' '.join(words[1:]) or 'train.py'}")
    if not Path(name).exists():
        raise CommandError(f"there is no file {name}. For a module, write anomaly run -m MODULE.")


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    from ..callbacks import JsonLines, LogDirectory

    options = {name: getattr(arguments, name) for name in ("raise_on", "on_anomaly", "check_inf")}
    if arguments.logdir is not None:
        try:
            options["callbacks"] = [JsonLines(LogDirectory(arguments.logdir).create())]
        except (OSError, ValueError) as error:
            raise CommandError(str(error)) from None
    return options


def _trace(steps: Steps | None, options: dict[str, Any]) -> None:
    from .._mode import set_detect_anomaly
    from .window import Window

    if steps is None:
        set_detect_anomaly(True, **options)
    else:
        Window(steps.start, steps.stop, options).watch()
