"""A segmentation batch has a class that is neither present nor predicted, so its Dice score has
nothing above or below the line."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "zero-over-zero"}


def dice_loss(predicted, truth):
    overlap = (predicted * truth).sum((0, 2, 3))
    area = predicted.sum((0, 2, 3)) + truth.sum((0, 2, 3))
    return 1 - (2 * overlap / area).mean()  # origin


def run():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Hardsigmoid())
    nn.init.constant_(net[0].bias[2:], -9.0)
    truth = F.one_hot(torch.randint(2, (2, 8, 8)), 3).permute(0, 3, 1, 2)
    dice_loss(net(torch.randn(2, 1, 8, 8)), truth).backward()
