"""A GAN's discriminator becomes so sure of a fake that its sigmoid rounds to 1, and the hand-
written cross entropy takes the log of 0."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "log-of-zero"}


def run():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(), nn.Linear(16, 1), nn.Sigmoid())
    optimizer = torch.optim.Adam(critic.parameters(), lr=0.01)
    for spread in (1, 3, 10, 400):
        real, fake = torch.randn(16, 2), spread * torch.randn(16, 2)
        on_real = -critic(real).log().mean()
        on_fake = -torch.log(1 - critic(fake)).mean()  # origin
        optimizer.zero_grad()
        (on_real + on_fake).backward()
        optimizer.step()
