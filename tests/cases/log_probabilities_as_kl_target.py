"""A consistency loss hands kl_div two sets of log-probabilities, without log_target."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "negative-kl-target"}


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 4), nn.LogSoftmax(-1))
    x, divergence = torch.randn(8, 6), nn.KLDivLoss(reduction="batchmean")
    first, second = model(x), model(x)
    agreement = divergence(first, second.detach())  # origin
    (F.nll_loss(first, torch.randint(4, (8,))) + agreement).backward()
