"""A residual denoiser starts as the identity. On a clean batch its error is exactly 0, where the
root of the mean has no slope."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "backward", "cause": "square-root-at-zero"}


def run():
    torch.manual_seed(0)
    correction = nn.Conv1d(1, 1, 3, padding=1, bias=False)
    nn.init.zeros_(correction.weight)
    clean = torch.randn(4, 1, 16)
    error = F.mse_loss(clean + correction(clean), clean)
    loss = error**0.5  # origin
    loss.backward()
