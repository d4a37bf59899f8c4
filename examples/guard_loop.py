"""A plain training loop that meets one bad batch, names the line, skips the step and goes on.

python examples/guard_loop.py [LOGDIR]
"""

import sys

import torch
from torch import nn

import anomaly

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def batches():
    for step in range(60):
        features = torch.rand(16, 8)
        prices = 1 + features.sum(1)
        if step == 40:
            prices[11] = -1  # stands for "not known" in the data
        yield features, prices


def forward_backward(batch):
    features, prices = batch
    targets = prices.log()
    loss = nn.functional.mse_loss(model(features).squeeze(1), targets)
    loss.backward()
    return loss


logdir = sys.argv[1] if len(sys.argv) > 1 else "anomaly_logs"
guard = anomaly.Guard(model, optimizer, on_anomaly="skip", logdir=logdir)
for batch in batches():
    optimizer.zero_grad()
    loss = guard.run(forward_backward, batch)
    if guard.check():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
print(f"final loss {loss.item():.4f}")
