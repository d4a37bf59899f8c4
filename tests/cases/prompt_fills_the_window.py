"""Fine-tuning ignores the prompt's tokens. One prompt is so long that truncation leaves no answer
to learn from."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "every-label-ignored"}


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.LayerNorm(8), nn.Linear(8, 20))
    optimizer = torch.optim.AdamW(model.parameters())
    for prompt_length in (3, 5, 9):
        tokens = torch.randint(20, (1, 12))[:, :8]
        labels = tokens.masked_fill(torch.arange(8) < prompt_length, -100)
        loss = F.cross_entropy(model(tokens)[0, :-1], labels[0, 1:])  # origin
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
