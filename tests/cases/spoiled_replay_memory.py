"""Rewards are min-max scaled as they are stored. One flat episode goes into the memory, and is
sampled many steps later."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "zero-over-zero"}


def run():
    torch.manual_seed(0)
    memory, critic = torch.zeros(8, 5), nn.Linear(3, 5)
    optimizer = torch.optim.Adam(critic.parameters())
    for step in range(14):
        rewards = torch.zeros(5) if step == 6 else torch.rand(5)
        memory[step % 8] = (rewards - rewards.min()) / (rewards.max() - rewards.min())  # origin
        optimizer.zero_grad()
        F.mse_loss(critic(torch.randn(3)), memory[(step - 5) % 8]).backward()
        optimizer.step()
