"""The state of every generator that a forward pass is likely to draw from."""

import ctypes
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_TWISTER_BYTES = 625 * 4  # a Mersenne Twister's words, and its position in them


class RandomState(NamedTuple):
    cpu: Tensor
    accelerators: Sequence[tuple[torch.device, Tensor]]
    generators: Sequence[tuple[torch.Generator, Tensor]]
    python: Any
    numpy: Any

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for device, state in self.accelerators:
            torch.get_device_module(device).set_rng_state(state, device)
        for generator, state in self.generators:
            generator.set_state(state)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


def random_state(
    accelerators: Sequence[torch.device], generators: Sequence[torch.Generator]
) -> RandomState:
    return RandomState(
        torch.default_generator.get_state(),
        accelerators and [(d, torch.get_device_module(d).get_rng_state(d)) for d in accelerators],  # type: ignore[arg-type]
        generators and [(generator, generator.get_state()) for generator in generators],  # type: ignore[arg-type]
        _python.state(),
        _numpy.state(),
    )


class _Twister:
    """Asking Python and NumPy for their states costs more than all the rest of a guarded step.

    So this peeks at the generator's memory, and asks again only if that has changed. It never
    writes there. Each of them may also keep a spare normal deviate elsewhere, whose use changes
    no memory that is peeked at, so a state with a spare is never reused.
    """

    def __init__(
        self,
        generator: Callable[[], Any],
        address_in: Callable[[Any], int | None],
        ask: Callable[[], Any],
        has_spare: Callable[[Any], bool],
    ) -> None:
        self._current, self._address_in = generator, address_in
        self._ask, self._has_spare = ask, has_spare
        self._generator: Any = None  # held, so that its memory stays
        self._memory: Any = None
        self._peeked: bytes | None = None
        self._state: Any = None

    def state(self) -> Any:
        if (generator := self._current()) is not self._generator:
            address = self._address_in(generator)
            self._generator, self._peeked = generator, None
            self._memory = address and (ctypes.c_char * _TWISTER_BYTES).from_address(address)
        if not self._memory:
            return self._ask()
        if (peeked := self._memory.raw) != self._peeked:
            self._state = self._ask()
            self._peeked = None if self._has_spare(self._state) else peeked
        return self._state


def _python_address(generator: Any) -> int | None:
    fits = random.Random.__mro__[1].__basicsize__ - object.__basicsize__ in range(
        _TWISTER_BYTES, _TWISTER_BYTES + 8
    )
    known = sys.implementation.name == "cpython" and type(generator) is random.Random and fits
    return id(generator) + object.__basicsize__ if known else None


def _numpy_address(generator: Any) -> int | None:
    return generator.ctypes.state_address if type(generator) is np.random.MT19937 else None


_python = _Twister(
    lambda: getattr(random.getstate, "__self__", None),
    _python_address,
    random.getstate,
    lambda state: state[2] is not None,
)
_numpy = _Twister(
    np.random.mtrand.get_bit_generator,
    _numpy_address,
    lambda: np.random.get_state(legacy=False),
    lambda state: bool(state["has_gauss"]),
)
