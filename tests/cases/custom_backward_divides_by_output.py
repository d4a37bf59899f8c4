"""A hand-written cube root divides by its own output in backward."""

import torch
import torch.nn.functional as F

EXPECT = {"phase": "backward", "cause": "division-by-zero"}


class CubeRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        root = x.sign() * x.abs() ** (1 / 3)
        ctx.save_for_backward(root)
        return root

    @staticmethod
    def backward(ctx, grad):
        (root,) = ctx.saved_tensors
        return grad / (3 * root.square())  # origin


def run():
    colours = torch.tensor([[0.2, 0.5, 0.7], [0.0, 0.0, 0.0]], requires_grad=True)
    F.mse_loss(CubeRoot.apply(colours), torch.full((2, 3), 0.4)).backward()
