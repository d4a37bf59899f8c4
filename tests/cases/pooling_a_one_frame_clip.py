"""A speaker model pools the mean and variance over time. After striding, a short clip has one
frame."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "variance-of-one-element"}


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.head = nn.Conv1d(4, 6, 5, stride=4), nn.Linear(12, 3)

    def forward(self, clip):
        frames = self.frames(clip).relu()
        variance, mean = torch.var_mean(frames, dim=-1)  # origin
        return self.head(torch.cat([mean, variance], -1))


def run():
    torch.manual_seed(0)
    model = Speaker().eval()
    with torch.inference_mode():
        for length in (40, 21, 7):
            model(torch.randn(1, 4, length))
