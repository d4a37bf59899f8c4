"""Forces come from torch.func.grad of an energy. Two padding atoms sit at the same place."""

import torch

EXPECT = {"phase": "backward", "cause": "square-root-at-zero"}


def energy(positions):
    first, second = torch.triu_indices(4, 4, 1)
    lengths = (positions[first] - positions[second]).square().sum(-1).sqrt()  # origin
    return (-lengths).exp().sum()


def run():
    torch.manual_seed(0)
    molecules = torch.randn(3, 4, 3)
    molecules[1, 2:] = 0
    torch.func.vmap(torch.func.grad(energy))(molecules)
