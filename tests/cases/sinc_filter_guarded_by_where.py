"""A learned low-pass filter picks 1 at its centre tap with where, and backward still goes through
sin(0) / 0."""

import torch
import torch.nn.functional as F

EXPECT = {"phase": "backward", "cause": "the-where-trap"}


def run():
    torch.manual_seed(0)
    cutoff = torch.tensor(0.3, requires_grad=True)
    phase = cutoff * torch.arange(-4.0, 5.0)
    ratio = phase.sin() / phase  # origin
    taps = torch.where(phase == 0, 1.0, ratio)
    F.conv1d(torch.randn(1, 1, 32), taps[None, None]).square().mean().backward()
