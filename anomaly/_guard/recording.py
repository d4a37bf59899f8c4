"""The micro-batches of one step, each with all that it takes to run it again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _native
from ..callbacks._dispatch import warn_of_trouble
from . import batch
from .buffers import BufferSnapshot
from .randomness import RandomReader, RandomState
from .roster import Roster
from .watch import Loss, Watch

_MOST_MICRO_BATCHES = 4096


class MicroBatch(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    cpu_random: Tensor
    random: RandomState
    autocast: dict[str, torch.dtype]  # by device type, where it was on

    def spare(self) -> "MicroBatch":
        """A copy to run, since the function may change its batch."""
        return self._replace(args=batch.copy_of(self.args), kwargs=batch.copy_of(self.kwargs))

    def run_again(self) -> Any:
        self.random.restore(self.cpu_random)
        with _autocast(self.autocast), torch.inference_mode(False), torch.enable_grad():
            return self.function(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return batch.tensors_in((self.args, self.kwargs))


class Recording:
    def __init__(self, watch: Watch) -> None:
        self.losses: list[Loss | None] = []
        self.buffers = BufferSnapshot()  # as they were before the first micro-batch
        self._entries: list[tuple[Any, ...]] = []  # MicroBatch's fields: a tuple is quicker to make
        self._watch = watch
        self._random = RandomReader()
        self._capture = _native.load().capture

    @property
    def micro_batches(self) -> list[MicroBatch]:
        return [MicroBatch(*entry) for entry in self._entries]

    def add(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"guard.run() takes a function, not a {type(function).__name__}. Write "
                "guard.run(forward_backward, batch), and let the guard call it."
            )
        roster = self._watch.latest_roster
        if roster is None or roster.slots or self._entries:
            if roster is None:
                self._random = RandomReader(_torch_generators_around(function))
            roster = self._make_room()
        copied, cpu_random, is_autocast_on = self._capture(args)
        self._entries.append(
            (
                function,
                copied or batch.copy_of(args),
                kwargs and batch.copy_of(kwargs),
                cpu_random,
                self._random.read(roster),
                _autocast_dtypes(roster) if is_autocast_on else {},
            )
        )

    def add_result(self, result: Any) -> None:
        self.losses.append(keep_loss(result))

    def load(self, micro_batches: list[MicroBatch]) -> None:
        self._make_room()
        self._entries = list(micro_batches)

    def clear(self) -> None:
        self._entries, self.losses = [], []
        if self.buffers.slots:
            self.buffers.release()

    def _make_room(self) -> Roster:
        if len(self._entries) >= _MOST_MICRO_BATCHES:
            warn_of_trouble(
                f"guard.run() was called {_MOST_MICRO_BATCHES} times with no guard.check(), so "
                "those batches are forgotten. Call check() before each optimizer step."
            )
            self.clear()
        roster = self._watch.latest_roster
        if roster is None or not self._entries:
            roster = self._watch.roster()
            self.buffers.take(roster.slots)
        return roster

    def obstacle(self) -> str | None:
        """Why this cannot be run again, if it cannot."""
        if not self._entries:
            return "no forward and backward pass went through guard.run()"
        if any(batch.holds_iterator((m.args, m.kwargs)) for m in self.micro_batches):
            return "its batch is an iterator, and a replay would use up more of it"
        return None


def loss_in(result: Any) -> Any:
    """The scalar that a step's function gave, alone, first in a tuple or under the name "loss"."""
    if not isinstance(result, Tensor):
        if isinstance(result, Mapping):
            result = result.get("loss")
        elif isinstance(result, tuple | list) and result and not hasattr(result, "loss"):
            result = result[0]
        else:
            result = getattr(result, "loss", result)
    if isinstance(result, Tensor):
        return result if result.numel() == 1 and result.is_floating_point() else None
    return float(result) if isinstance(result, float | np.floating) else None


def keep_loss(result: Any) -> Loss | None:
    """Keeps no graph, does not wait for a device, and is safe from later changes in place."""
    loss = loss_in(result)
    if not isinstance(loss, Tensor):
        return loss  # type: ignore[no-any-return]
    loss = loss.detach()
    return (loss.to_local() if hasattr(loss, "to_local") else loss).clone()


def _torch_generators_around(function: Callable[..., Any]) -> list[torch.Generator]:
    """Other kinds take too long to read on each step. A replay only puts them back."""
    from .surroundings import surroundings_of  # needs the extension, unlike reading a bundle

    return [
        each for each in surroundings_of([function]).generators if isinstance(each, torch.Generator)
    ]


def _autocast_dtypes(roster: Roster) -> dict[str, torch.dtype]:
    types = {"cpu", *(device.type for device in roster.accelerators)}
    return {
        each: torch.get_autocast_dtype(each) for each in types if torch.is_autocast_enabled(each)
    }


@contextmanager
def _autocast(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    accelerator = torch.accelerator.current_accelerator()
    with ExitStack() as stack:
        for device_type in {"cpu", *dtypes, *([accelerator.type] if accelerator else [])}:
            if device_type in dtypes or torch.is_autocast_enabled(device_type):
                dtype = dtypes.get(device_type)
                stack.enter_context(torch.autocast(device_type, dtype, enabled=dtype is not None))
        # Weights that were cast before would hide an overflow in the cast.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield
