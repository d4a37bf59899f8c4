"""A depth sensor gives Inf where it saw nothing. The loss multiplies those pixels by a mask of
zeros."""

import numpy as np
import torch
from torch import nn

EXPECT = {"phase": "input", "cause": "masked-too-late"}


def run():
    torch.manual_seed(0)
    depth = np.random.default_rng(0).uniform(1, 9, (1, 1, 6, 6)).astype("f4")
    depth[..., 0, :2] = np.inf
    seen = torch.from_numpy(np.isfinite(depth))
    predicted = nn.Conv2d(3, 1, 3, padding=1)(torch.rand(1, 3, 6, 6))
    error = (predicted - torch.from_numpy(depth)).abs()  # origin
    ((error * seen).sum() / seen.sum()).backward()
