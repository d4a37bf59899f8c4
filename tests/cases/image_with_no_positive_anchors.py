"""A detector averages its box loss over the matched anchors, and a background image has none."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "mean-of-nothing"}


def run():
    torch.manual_seed(0)
    head = nn.Linear(8, 5)
    for best_overlap in (0.9, 0.3):
        outputs, overlaps = head(torch.randn(12, 8)), torch.linspace(0, best_overlap, 12)
        matched = overlaps > 0.5
        objectness = F.binary_cross_entropy_with_logits(outputs[:, 0], matched.float())
        boxes = F.smooth_l1_loss(outputs[matched, 1:], torch.rand(12, 4)[matched])  # origin
        (objectness + boxes).backward()
