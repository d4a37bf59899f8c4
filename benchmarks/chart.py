"""The README's chart: what each detector costs, and how many faults it traces to their line."""

from pathlib import Path

from matplotlib.figure import Figure

from .measure import Ratio
from .table import Table
from .tracing import DEBUGGER, DISPATCH, OURS, TORCH

_DETECTORS = (OURS, TORCH, DEBUGGER, DISPATCH)
_COLOURS = ("#1a7f64", *["#9aa1a9"] * 3)


def draw(timing: Table, accuracy: Table, path: Path) -> None:
    def slowdowns(workload: str) -> list[float]:
        row = dict(
            zip(timing.columns, next(r for r in timing.rows if r[0] == workload), strict=True)
        )
        return [cell.median if isinstance(cell := row[name], Ratio) else 0 for name in _DETECTORS]

    def scores(column: str) -> list[float]:
        by_name = {row[0]: row[accuracy.columns.index(column)] for row in accuracy.rows}
        return [cell if isinstance(cell := by_name.get(name), int) else 0 for name in _DETECTORS]

    panels = [
        ("Step time, transformer", slowdowns("transformer"), "{:.2f}x"),
        ("Step time, small MLP", slowdowns("small MLP"), "{:.2f}x"),
        ("Right line named", scores("right line"), "{:.0f}"),
        ("False alarms", scores("false alarms"), "{:.0f}"),
    ]
    figure = Figure(figsize=(11, 2.4), layout="constrained")
    for axes, (title, values, label) in zip(
        figure.subplots(1, 4, sharey=True), panels, strict=True
    ):
        axes.bar_label(axes.barh(_DETECTORS, values, color=_COLOURS), fmt=label, padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set(xlim=(0, max(values) * 1.3), xticks=[], ylim=(len(_DETECTORS) - 0.5, -0.5))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"On the CPU. {accuracy.title} of our own.", fontsize=9, x=0.99, ha="right")
    figure.savefig(path, dpi=150)
