"""A demand model is trained on the error of log(1 + x). Its head is linear, and forecasts less
than -1."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "log-of-a-negative"}


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
    features, sold = 20 * torch.randn(32, 5), torch.randint(100, (32, 1)).float()
    forecast = torch.log1p(model(features))  # origin
    F.mse_loss(forecast, sold.log1p()).sqrt().backward()
