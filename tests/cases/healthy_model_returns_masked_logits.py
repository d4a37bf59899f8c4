"""A policy's own output holds -Inf for illegal moves, at inference."""

import torch
from torch import nn

EXPECT = None


class Policy(nn.Linear):
    def forward(self, board):
        return super().forward(board).masked_fill(board != 0, -torch.inf)


def run():
    torch.manual_seed(0)
    board = torch.tensor([1.0, 0, -1, 0, 0, 1, 0, 0, -1])
    with torch.no_grad():
        scores = Policy(9, 9)(board)
    assert board[scores.argmax()] == 0
