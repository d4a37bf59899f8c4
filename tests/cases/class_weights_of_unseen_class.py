"""Class weights are the inverse of counts in a sample that lacks one class. All goes well until
that class turns up."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "division-by-zero"}


def run():
    torch.manual_seed(0)
    sample = torch.tensor([0, 1, 1, 0, 2, 1])
    weights = len(sample) / sample.bincount(minlength=4)  # origin
    model, criterion = nn.Linear(6, 4), nn.CrossEntropyLoss(weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for labels in torch.tensor([[0, 1, 2], [2, 2, 0], [1, 3, 0]]):
        optimizer.zero_grad()
        criterion(model(torch.randn(3, 6)), labels).backward()
        optimizer.step()
