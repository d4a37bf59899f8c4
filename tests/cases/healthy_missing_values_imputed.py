"""A table from numpy has gaps. Column means that skip them fill them in."""

import numpy as np
import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    table = torch.from_numpy(np.array([[1, np.nan], [2, 5], [np.nan, 7]], dtype="f4"))
    filled = torch.where(table.isnan(), table.nanmean(0), table)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    model(torch.cat([filled, table.isnan()], 1)).square().mean().backward()
    assert model[0].running_mean.isfinite().all()
