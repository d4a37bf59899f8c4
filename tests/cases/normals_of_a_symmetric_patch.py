"""Surface normals come from the SVD of local neighbourhoods. On a regular grid the two tangent
directions tie."""

import torch

EXPECT = {"phase": "backward", "cause": "repeated-singular-values"}


def run():
    ring = torch.tensor([[1.0, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])
    offsets = torch.zeros(4, 3, requires_grad=True)
    patch = ring + offsets
    _, _, axes = torch.linalg.svd(patch.T @ patch)  # origin
    (1 - axes[-1] @ torch.tensor([0.6, 0.0, 0.8])).backward()
