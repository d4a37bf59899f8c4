"""A module remembers its best loss in a buffer that starts at Inf, and a second copy is restored
from its state."""

import copy

import torch
from torch import nn

EXPECT = None


class Tracked(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("best", torch.full((2,), torch.inf))


def run():
    torch.manual_seed(0)
    model = Tracked()
    optimizer = torch.optim.NAdam(model.parameters())
    for _ in range(3):
        loss = model(torch.randn(4, 3)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        model.best[0] = torch.minimum(model.best[0], loss.detach())
    restored = copy.deepcopy(model)
    restored.load_state_dict(model.state_dict())
    assert restored(torch.ones(3)).isfinite()
    assert restored.best.isinf().tolist() == [False, True]
