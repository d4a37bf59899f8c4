"""`make gpu-check` and its benchmark, as far as they go without a GPU."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(str(ROOT / "tools" / "gpu_check.py"))


@pytest.mark.slow
@pytest.mark.parametrize("program", [["tools/gpu_check.py"], ["-m", "benchmarks.gpu"]])
def test_without_a_gpu_it_says_so_and_fails(program):
    result = python(*program)
    assert result.returncode == 1
    assert "no CUDA device" in result.stderr


def test_every_stage_runs_and_each_failure_counts(tool, capsys):
    def stage(name, code, **environment):
        return tool["Stage"](name, [sys.executable, "-c", code], environment)

    good = stage("good", "import os; assert os.environ['WORD'] == 'yes'", WORD="yes")
    assert tool["run_stages"]([good], seconds=60)
    assert not tool["run_stages"]([stage("bad", "raise SystemExit(3)"), good], seconds=60)
    assert not tool["run_stages"]([tool["Stage"]("absent", ["no-such-program"])], seconds=60)
    assert not tool["run_stages"]([stage("endless", "import time; time.sleep(600)")], seconds=0.2)
    printed = capsys.readouterr().out
    assert printed.count("good: passed") == 2
    for outcome in ("bad: FAILED with status 3", "no-such-program was not found", "out of time"):
        assert outcome in printed


@pytest.mark.slow
def test_the_stages_select_tests_that_exist(tool):
    commands = {
        tuple(stage.command[stage.command.index("pytest") :])
        for stage in tool["stages"](None)
        if "pytest" in stage.command
    }
    assert len(commands) == 2
    for command in commands:
        result = python("-m", *command, "--collect-only")
        assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_the_benchmark_runs_on_the_cpu_and_its_status_follows_its_targets(tmp_path):
    saved = tmp_path / "figures.json"
    result = python("-m", "benchmarks.gpu", "--rehearse", "--seconds", 0, "--json", saved)
    assert saved.exists(), result.stderr
    verdicts = [row[-1] for row in json.loads(saved.read_text())["rows"] if row[-1]]
    assert len(verdicts) == 4
    assert result.returncode == ("MISSED" in verdicts)
