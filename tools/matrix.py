"""Builds the extension and runs the core tests on several versions of torch and Python.

Each row has a venv under .venvs/, which later runs reuse: delete one to have it made again. On
Linux a row takes about 6 GB, because PyPI's torch brings CUDA.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENVS = ROOT / ".venvs"

TORCH_VERSION = "import torch; print(torch.__version__)"
TIMED_BUILD = """
import time, torch, anomaly._native
start = time.perf_counter()
anomaly._native.load()
print(f"{time.perf_counter() - start:.0f} s")
"""


class RowError(Exception):
    """A row stopped before its tests. The message is for the table."""


@dataclass(frozen=True)
class Row:
    torch: str
    python: str

    @property
    def venv(self) -> Path:
        return VENVS / f"torch-{self.torch}-python-{self.python}"

    @property
    def interpreter(self) -> Path:
        return self.venv / "bin/python"


@dataclass
class Result:
    torch: str
    python: str
    build_time: str = "-"
    outcome: str = ""
    passed: bool = False


# Every torch and every Python at least once. The full product would take three times the disk.
COVERING_ROWS = [
    Row("2.9.1", "3.12"),
    Row("2.11.0", "3.13"),
    Row("2.13.0", "3.11"),
    Row("newest", "3.11"),
]


def select_rows(torches: list[str], pythons: list[str]) -> list[Row]:
    if torches and pythons:
        return [Row(torch, python) for torch in torches for python in pythons]
    return [
        row
        for row in COVERING_ROWS
        if (not torches or any(f"{row.torch}.".startswith(f"{torch}.") for torch in torches))
        and (not pythons or row.python in pythons)
    ]


def find_python(version: str) -> str:
    name = f"python{version}"
    candidates = [shutil.which(name)]
    if shutil.which("pyenv"):
        candidates += capture("pyenv", "whence", "--path", name).stdout.splitlines()
    for candidate in candidates:
        # A pyenv shim is on PATH even when its version is not selected, and then it fails.
        if candidate and capture(candidate, "--version").returncode == 0:
            return candidate
    raise RowError(f"no {name} on PATH or in pyenv")


def install(row: Row) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    marker = row.venv / ".installed-for"
    if marker.exists() and marker.read_text() == repr(project["project"]):
        return
    torch = "torch" if row.torch == "newest" else f"torch=={row.torch}"
    # With no cache, since pip would keep a second copy of each multi-gigabyte download.
    pip_install = [row.interpreter, "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    for command in (
        [find_python(row.python), "-m", "venv", row.venv],
        [*pip_install, torch],
        [*pip_install, "--editable", f"{ROOT}[test]"],
    ):
        if subprocess.run(command, check=False).returncode != 0:
            raise RowError("install failed")
    marker.write_text(repr(project["project"]))


def build(row: Row, cache: str) -> str:
    built = capture(row.interpreter, "-c", TIMED_BUILD, ANOMALY_CACHE_DIR=cache)
    if built.returncode != 0:
        print(built.stderr, file=sys.stderr)
        raise RowError("build failed")
    return built.stdout.strip()


def run_tests(row: Row, cache: str) -> tuple[bool, str]:
    arguments = ["tests/core", "-m", "not slow", "-q", "-n", "2"]
    tests = capture(row.interpreter, "-m", "pytest", *arguments, ANOMALY_CACHE_DIR=cache)
    if tests.returncode != 0:
        print(tests.stdout, tests.stderr, file=sys.stderr)
    return tests.returncode == 0, tests.stdout.strip().rpartition("\n")[2] or "pytest failed"


def run(row: Row, install_only: bool) -> Result:
    print(f"torch {row.torch} on Python {row.python} ...", flush=True)
    result = Result(row.torch, row.python)
    try:
        install(row)
        result.torch = capture(row.interpreter, "-c", TORCH_VERSION).stdout.strip() or row.torch
        if install_only:
            result.passed, result.outcome = True, "installed"
            return result
        with tempfile.TemporaryDirectory() as empty_cache:
            result.build_time = build(row, empty_cache)
            result.passed, result.outcome = run_tests(row, empty_cache)
    except RowError as error:
        result.outcome = str(error)
    return result


def capture(*command: str | Path, **environment: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def print_table(results: list[Result]) -> None:
    line = "| {:<14} | {:<6} | {:<15} | {:<40} |".format
    print()
    print(line("torch", "Python", "first-use build", "tests/core"))
    print(line(*["---"] * 4))
    for result in results:
        print(line(result.torch, result.python, result.build_time, result.outcome))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="--torch or --python alone picks from the usual rows. Both give every pair.",
    )
    parser.add_argument("--torch", nargs="+", default=[], help="such as 2.9.1 or newest")
    parser.add_argument("--python", nargs="+", default=[], help="such as 3.12")
    parser.add_argument("--install-only", action="store_true", help="only make the venvs")
    options = parser.parse_args()

    rows = select_rows(options.torch, options.python)
    if not rows:
        usual = ", ".join(f"{row.torch} on {row.python}" for row in COVERING_ROWS)
        parser.error(f"no usual row matches ({usual}). Give both --torch and --python.")
    results = [run(row, options.install_only) for row in rows]
    print_table(results)
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
