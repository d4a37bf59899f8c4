"""A recommender attends over each user's past items, and a new user has only padding."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "fully-masked-softmax-row"}


class HistoryPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.score = nn.Embedding(30, 8, padding_idx=0), nn.Linear(8, 1)

    def forward(self, history):
        items = self.items(history)
        scores = self.score(items).squeeze(-1)
        scores.masked_fill_(history == 0, float("-inf"))
        weights = F.softmax(scores, dim=1)  # origin
        return torch.einsum("bt,btd->bd", weights, items)


def run():
    torch.manual_seed(0)
    model = nn.Sequential(HistoryPooling(), nn.Dropout(0.1), nn.Linear(8, 30))
    history = torch.tensor([[4, 9, 2], [7, 0, 0], [0, 0, 0]])
    F.cross_entropy(model(history), torch.tensor([5, 1, 8])).backward()
