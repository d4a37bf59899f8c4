"""Two Ray Train workers, one of which gets a bad batch. The driver hears of it, and keeps the log.

python examples/guard_ray.py [LOGDIR]

Ray asks cloud metadata addresses as it starts. docs/trainers.md shows how to keep it offline.
"""

import sys
from pathlib import Path

import ray
import torch
from ray.train import RunConfig, ScalingConfig, get_context
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn

import anomaly
from anomaly.callbacks import Console
from anomaly.integrations.ray import Relay

logdir = Path(sys.argv[1] if len(sys.argv) > 1 else "anomaly_logs").absolute()
relay = Relay(callbacks=[Console()], logdir=logdir)


def train():
    rank = get_context().get_world_rank()
    torch.manual_seed(rank)
    model = prepare_model(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def forward_backward(batch):
        features, prices = batch
        targets = prices.log()
        loss = nn.functional.mse_loss(model(features).squeeze(1), targets)
        loss.backward()
        return loss

    guard = anomaly.Guard(model, optimizer, on_anomaly="skip", callbacks=[relay])
    for step in range(30):
        features = torch.rand(16, 8)
        prices = 1 + features.sum(1)
        if (rank, step) == (1, 20):
            prices[11] = -1  # stands for "not known" in the data
        optimizer.zero_grad()
        loss = guard.run(forward_backward, (features, prices))
        if guard.check():
            optimizer.step()
    if rank == 0:
        print(f"final loss {loss.item():.4f}")


ray.init(num_cpus=2, include_dashboard=False)
with relay:
    storage = RunConfig(storage_path=str(logdir / "ray"))
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()
