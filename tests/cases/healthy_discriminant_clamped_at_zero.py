"""Rays that miss a sphere have their discriminant clamped to 0. The root's gradient is NaN there,
and the clamp drops it."""

import torch

EXPECT = None


def run():
    radius = torch.tensor(1.0, requires_grad=True)
    discriminant = radius.square() - torch.tensor([0.2, 0.7, 1.5]).square()
    depth = 3 - discriminant.clamp(min=0).sqrt()
    (depth * (discriminant > 0)).sum().backward()
    assert radius.grad.isfinite()
