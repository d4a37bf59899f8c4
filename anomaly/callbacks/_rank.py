"""Which rank a report is being handled for."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_sender: ContextVar[int | None] = ContextVar("sender", default=None)


def current_rank() -> int:
    sender = _sender.get()
    if sender is not None:
        return sender
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    launched_as = os.environ.get("RANK", "")  # torchrun sets it before there is a process group
    return int(launched_as) if launched_as.isdecimal() else 0


@contextmanager
def on_behalf_of(rank: int) -> Iterator[None]:
    """For a process that handles what a worker sent it."""
    token = _sender.set(rank)
    try:
        yield
    finally:
        _sender.reset(token)
