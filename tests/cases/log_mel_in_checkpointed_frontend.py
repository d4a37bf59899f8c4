"""A checkpointed front end takes the log of filter energies with no floor, and ReLU has zeroed
some."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

EXPECT = {"phase": "forward", "cause": "log-of-zero"}


class Frontend(nn.Conv1d):
    def forward(self, audio):
        energy = super().forward(audio).relu()
        return 10 * energy.log10()  # origin


def run():
    torch.manual_seed(0)
    frontend, encoder = Frontend(1, 4, 8, stride=4), nn.GRU(4, 6, batch_first=True)
    features = checkpoint(frontend, torch.randn(2, 1, 40), use_reentrant=False)
    encoder(features.mT)[0].square().mean().backward()
