"""How time and memory grow with the number of ops, the size of tensors and the stack's depth."""

import contextlib
import ctypes
import gc
import tracemalloc
from collections.abc import Callable
from functools import partial

import torch

import anomaly

from . import rivals
from .measure import Mode, side_by_side
from .table import Cell, Table
from .workloads import chain

# Ops, elements, and frames added to the stack.
SHAPES = [
    (1_000, 10, 0),
    (10_000, 10, 0),
    (100, 100_000, 0),
    (100, 1_000_000, 0),
    (100, 10, 90),
    (100, 10, 900),
]
_LARGEST_SMALL_OBJECT = 512


class _HeapInfo(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def heap_bytes() -> int | None:
    """What malloc has handed out. None without glibc."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _HeapInfo
    sizes = mallinfo().sizes
    return int(sizes[4] + sizes[7])  # mapped, and in use


def run(seconds: float) -> Table:
    return Table(
        "A chain of multiplications, forward and backward",
        [
            "ops",
            "elements",
            "frames",
            "ms off",
            "ms traced",
            "ratio",
            "bytes a node",
            "torch's mode",
        ],
        [_row(*shape, seconds) for shape in SHAPES],
    )


def _row(ops: int, elements: int, frames: int, seconds: float) -> list[Cell]:
    forward = partial(_under, frames, partial(chain, ops, elements))
    steps = dict.fromkeys(("off", "on"), lambda: forward().backward())
    timings = side_by_side(steps, seconds, modes={"on": anomaly.detect_anomaly})
    plain = _bytes_kept(forward, contextlib.nullcontext)
    kept = [_bytes_kept(forward, mode) for mode in (anomaly.detect_anomaly, rivals.torch_mode)]
    return [
        *(ops, elements, frames),
        *(timings.seconds(name) * 1e3 for name in steps),
        timings.ratio("on", "off"),
        *(None if each is None or plain is None else round((each - plain) / ops) for each in kept),
    ]


def _under(frames: int, work: Callable[[], torch.Tensor]) -> torch.Tensor:
    return _under(frames - 1, work) if frames else work()


def _bytes_kept(forward: Callable[[], torch.Tensor], mode: Mode) -> int | None:
    with mode():
        forward()
        gc.collect()
        before = heap_bytes()
        graph = forward()
        after = heap_bytes()
        # Python's small objects are not malloc's. They are counted apart, since counting allocates.
        tracemalloc.start()
        graph = forward()
        traces = tracemalloc.take_snapshot().traces
        tracemalloc.stop()
    del graph
    small = sum(trace.size for trace in traces if trace.size <= _LARGEST_SMALL_OBJECT)
    return None if before is None or after is None else after - before + small
