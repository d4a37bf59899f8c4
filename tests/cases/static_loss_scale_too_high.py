"""A float16 model's loss is multiplied by a fixed factor, with no scaler to back off when the
gradient does not fit."""

import torch
from torch import nn

EXPECT = {"phase": "backward", "cause": "gradient-overflow"}


def run():
    torch.manual_seed(0)
    body, head = nn.Linear(8, 8).half(), nn.Linear(8, 1).half()
    features = body(torch.randn(16, 8).half()).sigmoid() * 40
    predictions = head(features)  # origin
    (8192 * predictions.float().mean()).backward()
