"""From captured stacks to a report's frames, and which of those are the user's."""

import linecache
import os
import sysconfig
from functools import lru_cache
from pathlib import Path, PurePath

import torch

from ._native.extension import native
from ._native.records import Call, Stack
from ._report.data import Frame, Frames

_EXCERPT_RADIUS = 4
_OURS = f"{Path(__file__).parent}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
_SCRIPTS = f"{sysconfig.get_path('scripts')}{os.sep}"
_GENERATED = ("<frozen ", "<eval_with_key>")
# They run the user's model. Other packages, such as transformers' models, are the user's model.
_RUNNERS = (
    "IPython", "ipykernel", "ipykernel_launcher", "tornado", "traitlets", "typing_extensions",
    "_pytest", "execnet", "pluggy", "pytest", "xdist",
    "accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning", "ray",
    "transformers/modeling_layers", "transformers/trainer", "transformers/utils",
)  # fmt: skip


@lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    if file.startswith((_OURS, _TORCH, _SCRIPTS, *_GENERATED)) or "torchinductor_" in file:
        return True
    _, installed, inside = PurePath(file).as_posix().rpartition("-packages/")
    if installed:
        return any(inside.startswith((f"{name}/", f"{name}.py")) for name in _RUNNERS)
    return file.startswith(_STANDARD_LIBRARY)


def is_ours(call: Call) -> bool:
    return call.code.co_filename.startswith(_OURS)


def is_in_torch(call: Call, *parts: str) -> bool:
    """Whether the call's file is `parts` within torch, or inside that folder."""
    return call.code.co_filename.startswith(_TORCH + str(PurePath(*parts)))


def line_of(call: Call) -> int:
    lines = (line for start, end, line in call.code.co_lines() if start <= call.offset < end)
    return next(lines, None) or call.code.co_firstlineno


def frame_of(call: Call) -> Frame:
    file, line = call.code.co_filename, line_of(call)
    source = linecache.getline(file, line).strip()
    return Frame(file, line, call.code.co_qualname, source, is_library(file))


def frames_of(stack: Stack) -> Frames:
    return tuple(frame_of(call) for call in stack if not is_ours(call))


def user_frame_of(stack: Stack) -> Frame | None:
    users = (call for call in reversed(stack) if not is_library(call.code.co_filename))
    call = next(users, None)
    return frame_of(call) if call else None


def here() -> Frames:
    return frames_of(native.stack())


def excerpt_around(frame: Frame) -> tuple[tuple[int, str], ...]:
    numbers = range(max(1, frame.line - _EXCERPT_RADIUS), frame.line + _EXCERPT_RADIUS + 1)
    lines = ((number, linecache.getline(frame.file, number)) for number in numbers)
    return tuple((number, text.rstrip()) for number, text in lines if text)


def frames_of_traceback(error: BaseException) -> Frames:
    calls, entry = [], error.__traceback__
    while entry:
        calls.append(Call(entry.tb_frame.f_code, entry.tb_lasti, None))
        entry = entry.tb_next
    return frames_of(tuple(calls))
