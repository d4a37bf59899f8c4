"""Which step the program is at, counted by optimizer steps since the mode came on."""

from weakref import WeakKeyDictionary

from torch.optim import Optimizer


class StepCounter:
    def __init__(self) -> None:
        self.restart(0)

    def restart(self, first: int) -> None:
        self._first = self._next = first
        self._taken: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._passes = 0

    def current(self) -> int | None:
        """None after several backward passes with no optimizer, whose steps we cannot see."""
        return self._next if self._taken or self._passes == 0 else None

    def count_pass(self) -> None:
        self._passes += 1

    def in_step(self) -> int:
        return self._next

    def count_step(self, optimizer: Optimizer) -> bool:
        """Several optimizers may share a step. Returns whether this one began a new one."""
        taken = self._taken[optimizer] = self._taken.get(optimizer, self._first) + 1
        is_new = taken > self._next
        self._next = max(self._next, taken)
        return is_new


steps = StepCounter()
