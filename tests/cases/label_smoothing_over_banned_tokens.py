"""Special tokens are banned with -Inf logits. Label smoothing then asks for a little probability
on each of them."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "masked-class-in-the-loss"}


def run():
    torch.manual_seed(0)
    decoder = nn.Linear(8, 12)
    logits = decoder(torch.randn(6, 8))
    logits[:, :2] = -torch.inf
    targets = torch.randint(2, 12, (6,))
    F.cross_entropy(logits, targets, label_smoothing=0.1).backward()  # origin
