"""A residual stream has grown an outlier of several hundred. A hand-written float16 norm squares
it, and the auxiliary loss on the norm is Inf."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "overflow"}


class RMSNorm(nn.Module):
    def forward(self, x):
        power = x.pow(2).mean(-1, keepdim=True)  # origin
        return x * torch.rsqrt(power + 1e-3), power.log().mean()


def run():
    torch.manual_seed(0)
    stream = torch.randn(3, 16).half()
    stream[1, 5] = 420
    normed, size = RMSNorm()(stream.requires_grad_())
    (normed.mean() + 1e-3 * size).backward()
