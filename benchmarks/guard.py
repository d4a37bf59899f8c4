"""Guard beside the check that people write by hand."""

import torch

from . import workloads
from .measure import Step, side_by_side
from .table import Cell, Table


def run(seconds: float) -> Table:
    return Table(
        "Time for a checked step, as a ratio to an unchecked one",
        ["", "ms", "anomaly.Guard", "isfinite() on each gradient"],
        [_row(name, seconds) for name in workloads.MODELS],
    )


def _row(name: str, seconds: float) -> list[Cell]:
    plain, guarded, by_hand = workloads.trainings(name, 3)
    steps = {
        "off": plain.step,
        "guard": guarded.guarded_step(),
        "by hand": _checked_by_hand(by_hand),
    }
    timings = side_by_side(steps, seconds)
    ratios = (timings.ratio(each, "off") for each in ("guard", "by hand"))
    return [name, timings.seconds("off") * 1e3, *ratios]


def _checked_by_hand(training: workloads.Training) -> Step:
    def step() -> None:
        training.optimizer.zero_grad()
        loss = training.forward_backward(training.batch)
        gradients = (each.grad for each in training.model.parameters() if each.grad is not None)
        if torch.isfinite(loss) and all(torch.isfinite(each).all() for each in gradients):
            training.optimizer.step()

    return step


if __name__ == "__main__":
    print(run(seconds=6.0))
