"""An entropy bonus multiplies probabilities by their logs. Illegal actions are 0 and -Inf."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "zero-times-inf"}


def run():
    torch.manual_seed(0)
    policy = nn.Linear(6, 5)
    legal = torch.tensor([True, True, False, True, False])
    log_probs = torch.where(legal, policy(torch.randn(4, 6)), -torch.inf).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)  # origin
    (-log_probs[:, 0].mean() - 0.01 * entropy.mean()).backward()
