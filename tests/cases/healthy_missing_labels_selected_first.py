"""Several assays are predicted at once, and NaN marks those not measured. They are left out before
the loss."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    labels = torch.tensor([[1.0, torch.nan, 0.0], [torch.nan, torch.nan, 1.0]])
    model, measured = nn.Linear(5, 3), labels == labels
    logits = model(torch.randn(2, 5))
    F.binary_cross_entropy_with_logits(logits[measured], labels[measured]).backward()
    assert model.weight.grad.isfinite().all()
