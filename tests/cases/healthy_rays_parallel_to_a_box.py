"""Ray-box intersection divides by direction components that are zero, and relies on the infinities
to sort themselves out."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    origins = torch.tensor([[-3.0, 0.2, 0.1], [0.3, -2.0, 0.4]])
    directions = torch.tensor([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
    low, high = (-1 - origins) / directions, (1 - origins) / directions
    near, far = torch.minimum(low, high).amax(-1), torch.maximum(low, high).amin(-1)
    points = origins + (near + far)[:, None] / 2 * directions
    field = nn.Linear(3, 1)
    field(points).sigmoid().mean().backward()
    assert low.isinf().any()
    assert field.weight.grad.isfinite().all()
