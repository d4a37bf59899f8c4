"""A DDP job in which one rank gets a bad batch. All skip the step, and the report names the rank.

torchrun --nproc-per-node 2 examples/guard_torchrun.py [LOGDIR]
"""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import anomaly

MICRO_BATCHES = 2

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def next_batch(step, micro_batch):
    features = torch.rand(16, 8)
    prices = 1 + features.sum(1)
    if (rank, step, micro_batch) == (1, 20, 0):
        prices[11] = -1  # stands for "not known" in the data
    return features, prices


def forward_backward(batch):
    features, prices = batch
    targets = prices.log()
    loss = nn.functional.mse_loss(model(features).squeeze(1), targets)
    (loss / MICRO_BATCHES).backward()
    return loss


logdir = sys.argv[1] if len(sys.argv) > 1 else "anomaly_logs"
with anomaly.Guard(model, optimizer, on_anomaly="skip", logdir=logdir) as guard:
    for step in range(30):
        optimizer.zero_grad()
        for micro_batch in range(MICRO_BATCHES):
            is_last = micro_batch == MICRO_BATCHES - 1
            with contextlib.nullcontext() if is_last else model.no_sync():
                loss = guard.run(forward_backward, next_batch(step, micro_batch))
        if guard.check():
            optimizer.step()

if rank == 0:
    print(f"final loss {loss.item():.4f}")
dist.barrier()
dist.destroy_process_group()
