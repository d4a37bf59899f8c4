import os
import socket
import subprocess
import sys

import pytest
import torch
from torch import nn

import anomaly
from anomaly import AnomalyError, AnomalyWarning
from guard.networks import (
    KINK,
    OVERFLOW,
    Net,
    assert_identical,
    batch,
    is_finite,
    logged,
    source_of,
)

transformers = pytest.importorskip("transformers")

from anomaly.integrations.transformers import attach  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::anomaly.AnomalyWarning", "ignore::UserWarning"),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x):
        return {"loss": self.net(x)}


class Samples(torch.utils.data.IterableDataset):
    def __init__(self, fault):
        self.fault = fault

    def __iter__(self):
        return ({"x": x} for i in range(8) for x in batch(i, self.fault if i == 3 else None))


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def make_trainer(folder, fault=None, scale=None, **options):
    defaults = {
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
    }
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, **defaults | options
    )
    torch.manual_seed(0)
    trainer = transformers.Trainer(Model(), arguments, train_dataset=Samples(fault))
    if scale:  # accelerate makes no scaler on the CPU
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", scale), True
        accelerator.state._mixed_precision = "fp16"
    return trainer


def test_a_bad_batch_raises_with_its_line(tmp_path):
    trainer = make_trainer(tmp_path, "forward")
    attachment = attach(trainer)
    with pytest.raises(AnomalyError) as caught:
        trainer.train()
    report = caught.value.report
    assert (report.step, report.micro_batch, report.origin.module) == (1, 1, "net.head")
    assert source_of(report) == source_of(attachment.last_report) == OVERFLOW
    assert is_finite(trainer.model)
    assert "training_step" not in vars(trainer)

    model = Model()
    again = anomaly.replay(
        report.bundle, model, lambda inputs, count: model(**inputs)["loss"].backward()
    )
    assert source_of(again) == OVERFLOW


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("backward", {}),
        ("backward", {"bf16": True}),
        ("forward", {"scale": 8.0}),
        ("forward", {"scale": 8.0, "optim": "adamw_torch"}),
    ],
)
def test_a_bad_window_is_skipped(tmp_path, fault, options):
    trainer = make_trainer(tmp_path, fault, **options)
    attach(trainer, on_anomaly="skip", logdir=tmp_path / "mine")
    trainer.train()
    (report,) = logged(tmp_path / "mine")
    assert (report.step, source_of(report)) == (1, KINK if fault == "backward" else OVERFLOW)
    assert is_finite(trainer.model)
    assert [state["step"] for state in trainer.optimizer.state.values()] == [3] * 7


def test_a_healthy_run_is_unchanged_even_if_attached_twice(tmp_path):
    plain = make_trainer(tmp_path)
    plain.train()
    guarded = make_trainer(tmp_path)
    attach(guarded)
    attachment = attach(guarded)
    guarded.train()
    assert_identical(guarded.model.state_dict(), plain.model.state_dict())
    assert attachment.last_report is None


def test_the_scalers_overflows_are_no_anomaly(tmp_path):
    trainer = make_trainer(tmp_path, scale=2.0**30)
    attachment = attach(trainer)
    trainer.train()
    assert (attachment.last_report, trainer.accelerator.scaler.get_scale()) == (None, 2**26)


def test_spoiled_weights_are_not_saved(tmp_path):
    trainer = make_trainer(tmp_path, "forward", save_strategy="steps", save_steps=1)
    attach(trainer, on_anomaly="warn")
    trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_last_step_that_spoils_the_weights_is_seen(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1, learning_rate=1e300)
    attach(trainer)
    with pytest.raises(AnomalyError, match="optimizer step"):
        trainer.train()


def test_an_optimizer_that_steps_in_backward_is_said_at_the_start(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.create_optimizer()
    trainer.args.optim = transformers.training_args.OptimizerNames.GALORE_ADAMW_LAYERWISE
    attach(trainer)
    with pytest.warns(AnomalyWarning, match="steps during backward.*NOT guarded"):
        trainer.train()


def test_what_is_no_trainer_is_refused():
    with pytest.raises(TypeError, match="takes a transformers Trainer"):
        attach(Model())


def train_with_ddp(folder):
    trainer = make_trainer(
        folder,
        "backward",
        max_steps=2,
        ddp_backend="gloo",
        accelerator_config={"dispatch_batches": False},
    )
    attach(trainer, on_anomaly="skip")
    trainer.train()
    assert is_finite(trainer.model)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_ddp(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, __file__, tmp_path]
    subprocess.run(command, env=env, timeout=400, check=True)
    (report,) = logged(tmp_path)
    assert (report.rank, report.step, source_of(report)) == (1, 0, KINK)


if __name__ == "__main__":
    train_with_ddp(sys.argv[1])
