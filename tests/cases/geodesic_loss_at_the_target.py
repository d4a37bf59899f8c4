"""A pose loss is the angle between two rotations. One prediction is exactly right, and acos is
vertical at 1."""

import torch

EXPECT = {"phase": "backward", "cause": "infinite-slope-at-the-edge"}


def run():
    target = torch.eye(3).expand(2, 3, 3)
    twist = torch.tensor([[0.0, 0, 0], [0.2, 0.1, 0.4]], requires_grad=True)
    predicted = torch.matrix_exp(torch.linalg.cross(torch.eye(3)[None], twist[:, None]))
    trace = (predicted.mT @ target).diagonal(dim1=1, dim2=2).sum(-1)
    angle = torch.arccos((trace - 1) / 2)  # origin
    angle.mean().backward()
