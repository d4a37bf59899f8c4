"""A padding mask of -1e9 is built in float32 and cast to the model's float16. For a sequence that
is all padding, softmax then sees only -Inf."""

import torch

EXPECT = {"phase": "forward", "cause": "cast-overflow"}


def run():
    torch.manual_seed(0)
    x = torch.randn(2, 4, 8).half().requires_grad_()
    kept = torch.tensor([[1.0, 1, 1, 0], [0, 0, 0, 0]])
    bias = (1 - kept[:, None]) * -1e9
    bias = bias.to(x.dtype)  # origin
    weights = (x @ x.mT + bias).softmax(-1)
    (weights @ x).float().mean().backward()
