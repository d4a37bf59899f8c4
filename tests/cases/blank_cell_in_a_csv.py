"""One reading is missing from a CSV file, and numpy parses the gap as NaN."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "input", "cause": "bad-data"}


def run():
    torch.manual_seed(0)
    table = np.genfromtxt(io.StringIO("1,2,3\n2,,4\n3,4,5\n4,5,7"), delimiter=",", dtype="f4")
    series = torch.from_numpy(table)
    forecaster = nn.LSTM(3, 3)
    outputs, _ = forecaster(series[:-1])  # origin
    F.mse_loss(outputs, series[1:]).backward()
