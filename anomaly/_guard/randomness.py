"""The state of every generator that a forward pass is likely to draw from."""

import ctypes
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .roster import Roster

_TWISTER_BYTES = 625 * 4  # a Mersenne Twister's words, and its position in them
# The position moves with each draw, and all words change when it wraps or is seeded.
_PEEKED_BYTES = 4 * 4


class RandomState(NamedTuple):
    """Of all but torch's CPU generator, which is kept apart since it changes far more often."""

    accelerators: Sequence[tuple[torch.device, Tensor]]
    generators: Sequence[tuple[Any, Any]]  # the user's own, with their states
    python: Any
    numpy: Any

    def restore(self, cpu: Tensor) -> None:
        torch.set_rng_state(cpu)
        for device, state in self.accelerators:
            torch.get_device_module(device).set_rng_state(state, device)
        for generator, state in self.generators:
            _set_state(generator, state)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


class RandomReader:
    """Asking Python and NumPy for their states costs more than all the rest of a guarded step.

    So this peeks at their generators' memory, and asks again only if that has changed. It never
    writes there. Either may keep a spare normal deviate elsewhere, whose use changes no memory
    that is peeked at, so a state with a spare is never reused.
    """

    def __init__(self, generators: Sequence[Any] = ()) -> None:
        self._generators = generators  # besides those that the model holds
        self._state = RandomState((), (), None, None)
        self._owners: list[Any] = []  # held, so that their memory stays
        self._memories: list[Any] = [None, None]
        self._peeked: list[bytearray | bool] = [False, False]

    def read(self, roster: Roster) -> RandomState:
        if self._peeked != self._memories:
            self._ask_again()
        if not (roster.accelerators or roster.generators or self._generators):
            return self._state
        return self._state._replace(
            accelerators=[
                (d, torch.get_device_module(d).get_rng_state(d)) for d in roster.accelerators
            ],
            generators=[
                (each, _state_of(each)) for each in (*roster.generators, *self._generators)
            ],
        )

    def _ask_again(self) -> None:
        owners = [getattr(random.getstate, "__self__", None), np.random.mtrand.get_bit_generator()]
        if owners != self._owners:
            self._owners, self._peeked = owners, [False, False]
            self._memories = [_python_memory(owners[0]), _numpy_memory(owners[1])]
        python, numpy = self._state.python, self._state.numpy
        if self._peeked[0] != self._memories[0]:
            python = random.getstate()
        if self._peeked[1] != self._memories[1]:
            numpy = np.random.get_state(legacy=False)
        self._state = RandomState((), (), python, numpy)
        spares = python[2] is not None, numpy["has_gauss"]
        self._peeked = [
            memory is not None and not spare and bytearray(memory)
            for memory, spare in zip(self._memories, spares, strict=True)
        ]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _python_memory(generator: Any) -> Any:
    size = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
    known = sys.implementation.name == "cpython" and 0 <= size - _TWISTER_BYTES < 8
    if not known or type(generator) is not random.Random:
        return None
    return _memory_at(id(generator) + object.__basicsize__)  # the position comes first


def _numpy_memory(generator: Any) -> Any:
    if type(generator) is not np.random.MT19937:
        return None
    return _memory_at(
        generator.ctypes.state_address + _TWISTER_BYTES - _PEEKED_BYTES
    )  # and here last


def _memory_at(address: int) -> Any:
    return (ctypes.c_char * _PEEKED_BYTES).from_address(address)
