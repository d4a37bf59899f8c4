"""A convolutional net starts mixed-precision training with a scale that overflows, and the scaler
backs off."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv1d(4, 1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for x in torch.randn(12, 2, 2, 8):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x), x[:, :1, 2:])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**22
    assert all(parameter.isfinite().all() for parameter in model.parameters())
