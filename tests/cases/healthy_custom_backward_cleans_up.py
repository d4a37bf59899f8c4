"""A hand-written square root divides by zero in backward, and zeroes the result before it
returns."""

import torch

EXPECT = None


class SafeRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, grad):
        return (grad / (2 * ctx.saved_tensors[0])).nan_to_num_(0.0, 0.0, 0.0)


def run():
    torch.manual_seed(0)
    points = torch.randn(4, 2, requires_grad=True)
    SafeRoot.apply((points[:, None] - points).square().sum(-1)).mean().backward()
    assert points.grad.isfinite().all()
