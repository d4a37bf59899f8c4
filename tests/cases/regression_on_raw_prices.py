"""Plain SGD on unscaled features overshoots further at each step, until the squared error leaves
float32."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "overflow"}


def run():
    torch.manual_seed(0)
    area = 500 + 2000 * torch.rand(32, 1)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(20):
        loss = F.mse_loss(model(area), 300 * area)  # origin
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
