"""Which step the program is at, counted by optimizer steps since the mode came on."""


class StepCounter:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.first = 0
        self.taken = 0  # by the optimizer that has taken the most
        self.saw_optimizer = self.saw_pass = False

    def current(self) -> int | None:
        """None after a backward pass with no optimizer, whose steps we may be unable to see."""
        return None if self.saw_pass and not self.saw_optimizer else self.first + self.taken


steps = StepCounter()
