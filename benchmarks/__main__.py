"""Runs the benchmarks, and gives each as a table and all as JSON."""

import argparse
import ctypes
import json
import platform
import sys
from importlib import import_module
from pathlib import Path

import torch

NAMES = ("disabled", "tracing", "guard", "growth", "scan", "accuracy")


def keep_freed_memory() -> None:
    """Page faults, from glibc handing memory back and asking again, would drown out 1%."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_max = -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--seconds", type=float, default=6.0, help="for each row")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    parser.add_argument("--chart", type=Path, help="where to draw tracing and accuracy")
    options = parser.parse_args()
    names = options.names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}. Choose from {', '.join(NAMES)}.")
    if options.chart and not {"tracing", "accuracy"} <= set(names):
        parser.error("--chart needs the benchmarks tracing and accuracy.")

    keep_freed_memory()
    sys.setrecursionlimit(2000)
    machine = {
        "torch": torch.__version__,
        "python": platform.python_version(),
        "processor": platform.machine(),
        "threads": torch.get_num_threads(),
    }
    print(machine, "\nA ratio is a median, with half its 95% confidence interval.\n")
    tables = {}
    for name in names:
        tables[name] = import_module(f"benchmarks.{name}").run(options.seconds)
        print(tables[name], end="\n\n", flush=True)

    results = {"machine": machine, **{name: table.to_dict() for name, table in tables.items()}}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(results, indent=2, allow_nan=False))
    print(f"Saved as {options.json}")
    if options.chart:
        import_module("benchmarks.chart").draw(tables["tracing"], tables["accuracy"], options.chart)


if __name__ == "__main__":
    main()
