"""A low-rank adapter is kept in float16 beside its frozen base. One matrix starts at zero, so the
other's first gradient is zero too."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "optimizer", "cause": "optimizer-epsilon-in-float16"}


def run():
    torch.manual_seed(0)
    base = nn.Linear(8, 8).half().requires_grad_(False)
    adapter = nn.Sequential(nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)).half()
    nn.init.zeros_(adapter[1].weight)
    optimizer = torch.optim.AdamW(adapter.parameters(), lr=1e-4, foreach=True)
    x = torch.randn(4, 8).half()
    F.mse_loss(base(x) + adapter(x), x).backward()
    optimizer.step()  # origin
