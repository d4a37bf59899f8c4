"""Two checkpoints are merged by extrapolation, buffers and all, which leaves a batch norm with a
negative variance."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "negative-running-variance"}


def run():
    torch.manual_seed(0)
    base, tuned = (nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)) for _ in range(2))
    for _ in range(20):
        tuned(0.1 * torch.randn(4, 1, 6, 6))
    old, new = base.state_dict(), tuned.state_dict()
    base.load_state_dict({key: old[key] + 2 * (new[key] - old[key]) for key in old})
    with torch.no_grad():
        base.eval()(torch.randn(1, 1, 6, 6))  # origin
