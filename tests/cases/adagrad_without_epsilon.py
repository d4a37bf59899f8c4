"""A config sets eps to 0 to match a paper. Rows of the embedding that no batch has used are
updated by 0 / 0."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "optimizer", "cause": "optimizer-epsilon-is-zero"}


def run():
    torch.manual_seed(0)
    factors = nn.Embedding(20, 4)
    optimizer = torch.optim.Adagrad(factors.parameters(), eps=0.0, foreach=True)
    users, items = factors(torch.tensor([[0, 1], [12, 17]]))
    F.mse_loss((users * items).sum(-1), torch.tensor([4.0, 1.0])).backward()
    optimizer.step()  # origin
