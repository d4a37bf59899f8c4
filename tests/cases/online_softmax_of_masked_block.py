"""Blockwise attention keeps a running maximum that starts at -Inf. Under a sliding window the
first block is wholly masked for late queries."""

import torch

EXPECT = {"phase": "forward", "cause": "inf-minus-inf"}


def attend(scores, values, block):
    peak = torch.full((len(scores), 1), -torch.inf)
    total, mixed = torch.zeros(len(scores), 1), torch.zeros_like(values)
    for part, rows in zip(scores.split(block, 1), values.split(block), strict=True):
        higher = torch.maximum(peak, part.detach().amax(1, keepdim=True))
        decay, weights = (peak - higher).exp(), (part - higher).exp()  # origin
        total = total * decay + weights.sum(1, keepdim=True)
        mixed, peak = mixed * decay + weights @ rows, higher
    return mixed / total


def run():
    torch.manual_seed(0)
    x = torch.randn(8, 4, requires_grad=True)
    window = torch.ones(8, 8, dtype=torch.bool).tril().triu(-2)
    attend((x @ x.T).masked_fill(~window, -torch.inf), x, block=4).sum().backward()
