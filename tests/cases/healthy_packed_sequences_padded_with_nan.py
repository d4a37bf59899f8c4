"""Sequences are padded with NaN so that a leak would show, and packing leaves the padding out."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

EXPECT = None


def run():
    torch.manual_seed(0)
    padded = pad_sequence([torch.randn(n, 3) for n in (5, 3, 2)], padding_value=torch.nan)
    encoder = nn.LSTM(3, 4)
    _, (state, _) = encoder(pack_padded_sequence(padded, [5, 3, 2]))
    state.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in encoder.parameters())
