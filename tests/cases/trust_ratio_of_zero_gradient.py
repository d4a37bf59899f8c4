"""A hand-written layer-wise optimizer divides by the norm of each gradient, and a dead branch has
none."""

import torch
from torch import nn

EXPECT = {"phase": "optimizer", "cause": "division-by-zero"}


class LayerWise(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                trust = parameter.norm() / parameter.grad.norm()  # origin
                parameter.sub_(group["lr"] * trust * parameter.grad)


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1))
    nn.init.constant_(model[0].bias, -50)
    optimizer = LayerWise(model.parameters())
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
