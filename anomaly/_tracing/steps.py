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

    def begin_step(self, optimizer: Optimizer) -> None:
        self._taken.setdefault(optimizer, self._first)

    def end_step(self, optimizer: Optimizer) -> tuple[int, bool]:
        """The step's number, and whether this is the first optimizer to end it."""
        number = self._taken.get(optimizer, self._first)
        self._taken[optimizer] = number + 1
        is_first = number >= self._next
        self._next = max(self._next, number + 1)
        return self._next - 1, is_first


steps = StepCounter()
