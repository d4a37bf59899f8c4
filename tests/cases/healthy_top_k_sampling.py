"""Generation filters logits to -Inf before it samples."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30)).eval()
    token = torch.tensor([3])
    with torch.inference_mode():
        for _ in range(5):
            logits = model(token) / 0.7
            logits[logits < logits.topk(5).values[:, -1:]] = -float("inf")
            token = torch.multinomial(logits.softmax(-1), 1)[0]
    assert logits.isneginf().sum() == 25
