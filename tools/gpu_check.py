"""Runs all that needs a GPU: the CUDA tests, the kernel under compute-sanitizer, the benchmarks.

It uses the Python that runs it, which needs a CUDA build of torch, pybind11, ninja, pytest and
hypothesis. It installs nothing and needs no network.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

PYTEST = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-m", "cuda"]
ALL_TESTS = ["tests/cuda", "tests/core/test_scan.py"]
# The first fails unless the kernel is in use, without which a sanitizer would find nothing.
SANITIZED_TESTS = [
    "tests/cuda/test_kernel.py::test_the_kernel_compiles_and_passes_its_self_check",
    "tests/cuda/test_kernel.py::test_one_read_serves_every_way_through_memory",
]


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def stages(json_file: Path | None) -> list[Stage]:
    save = ["--json", str(json_file.resolve())] if json_file else []
    return [
        Stage("build", [sys.executable, "-c", "import anomaly._native as native; native.load()"]),
        Stage("tests, with the kernel", [*PYTEST, *ALL_TESTS]),
        Stage("tests, with torch's own ops", [*PYTEST, *ALL_TESTS], {"ANOMALY_SCAN": "aten"}),
        Stage("benchmarks", [sys.executable, "-m", "benchmarks.gpu", *save]),
        *map(sanitizer_stage, ["memcheck", "racecheck", "synccheck"]),
    ]


def sanitizer_stage(tool: str) -> Stage:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = "compute-sanitizer"
    found = shutil.which(program) or shutil.which(program, path=toolkit) or program
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=anomaly_scan"]
    options += ["--report-api-errors", "no"]  # Libraries probe with calls that may fail.
    # In the caching allocator's large blocks, a read past a tensor's end would pass for valid.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Stage(tool, [found, *options, *PYTEST, *SANITIZED_TESTS], uncached)


def outcome_of(stage: Stage, seconds: float) -> str:
    inherited = {name: value for name, value in os.environ.items() if name != "ANOMALY_SCAN"}
    try:
        status = subprocess.call(
            stage.command, cwd=ROOT, env=inherited | stage.environment, timeout=seconds
        )
    except FileNotFoundError:
        return f"FAILED, since {stage.command[0]} was not found"
    except subprocess.TimeoutExpired:
        return "FAILED, out of time"
    return f"FAILED with status {status}" if status else "passed"


def run_stages(stages: list[Stage], seconds: float) -> bool:
    """Goes on after a failure, since time on a GPU is scarce. Returns whether all passed."""
    deadline = time.monotonic() + seconds
    outcomes, summary = [], []
    for stage in stages:
        print(f"\n== {stage.name}", flush=True)
        start = time.monotonic()
        outcomes.append(outcome_of(stage, deadline - start))
        summary.append(f"{stage.name}: {outcomes[-1]} ({time.monotonic() - start:.0f} s)")
    print("\n== summary", *summary, sep="\n")
    return all(outcome == "passed" for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to save the benchmarks' figures")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all stages")
    arguments = parser.parse_args()

    try:
        import torch
    except ImportError:
        sys.exit(f"{sys.executable} has no torch. Name one that does: make gpu-check PYTHON=...")
    if not torch.version.cuda or not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device, so nothing was checked.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {sys.version}")
    return 0 if run_stages(stages(arguments.json), 60 * arguments.minutes) else 1


if __name__ == "__main__":
    sys.exit(main())
