"""Each example meets one bad batch, names its line and trains on."""

import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from anomaly import _native
from guard.networks import logged, source_of
from integrations.sealed_ray import run_sealed

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
LOG_OF_PRICE = "targets = prices.log()"


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        _native.load()
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "GLOO_SOCKET_IFNAME": loopback,
            "HF_HUB_OFFLINE": "1",
        }
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | env,
            capture_output=True,
            text=True,
            timeout=400,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        assert_trained(result.stdout)
        return result.stderr

    return run


def assert_trained(output):
    assert math.isfinite(float(re.search(r"final loss ([\w.]+)", output)[1]))


def test_plain_loop(run, tmp_path):
    assert LOG_OF_PRICE in run(EXAMPLES / "guard_loop.py")
    (report,) = logged(tmp_path / "anomaly_logs")
    assert (report.step, report.sample, source_of(report)) == (40, 11, LOG_OF_PRICE)


def test_torchrun(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    printed = run("-m", "torch.distributed.run", *launch, EXAMPLES / "guard_torchrun.py")
    assert printed.count("on rank 1") == 1
    (report,) = logged(tmp_path / "anomaly_logs")
    assert (report.rank, report.step, report.micro_batch, report.sample) == (1, 20, 0, 11)


def test_lightning_cli(run, tmp_path):
    pytest.importorskip("lightning")
    folder = EXAMPLES / "lightning_cli"
    run(folder / "train.py", "fit", "--config", folder / "config.yaml", "--trainer.devices=1")
    logdir = tmp_path / "lightning_logs" / "version_0"
    assert [source_of(report) for report in logged(logdir)] == [LOG_OF_PRICE] * 4
    assert (logdir / "checkpoints" / "last.ckpt").exists()
    assert any(b"anomaly/report" in path.read_bytes() for path in logdir.glob("events.*"))


def test_transformers(run, tmp_path):
    pytest.importorskip("transformers")
    run(EXAMPLES / "guard_transformers.py")
    (report,) = logged(tmp_path / "trainer_output")
    assert (report.harm.victim, report.origin.phase) == ("loss", "forward")


def test_ray(tmp_path):
    _native.load()
    assert_trained(run_sealed(EXAMPLES / "guard_ray.py", tmp_path))
    (report,) = logged(tmp_path)
    assert (report.rank, report.step, source_of(report)) == (1, 20, LOG_OF_PRICE)
