"""The input of a log is made safe before the log, so that neither branch of where is ever non-
finite."""

import torch

EXPECT = None


def run():
    mass = torch.tensor([0.0, 0.25, 0.75], requires_grad=True)
    present = mass > 0
    entropy = -torch.where(present, mass * torch.where(present, mass, 1.0).log(), 0.0).sum()
    (slope,) = torch.autograd.grad(entropy, mass, create_graph=True)
    slope.square().sum().backward()
    assert mass.grad.isfinite().all()
