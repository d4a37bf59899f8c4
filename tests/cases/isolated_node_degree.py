"""A graph convolution scales by degree to the power -1/2, and one node has no edges."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "division-by-zero"}


def run():
    torch.manual_seed(0)
    edges = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    adjacency = torch.sparse_coo_tensor(edges, torch.ones(4), (4, 4), check_invariants=True)
    degree = torch.zeros(4).index_add_(0, edges[0], torch.ones(4))
    scale = degree.pow(-0.5)[:, None]  # origin
    features = nn.Linear(5, 3)(torch.randn(4, 5))
    logits = scale * torch.sparse.mm(adjacency, scale * features)
    F.cross_entropy(logits, torch.tensor([0, 1, 2, 0])).backward()
