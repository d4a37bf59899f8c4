"""Word vectors were normalized in numpy, the all-zero unknown token among them. It is first used
in the third batch."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "input", "cause": "bad-weights"}


def run():
    torch.manual_seed(0)
    vectors = np.random.default_rng(0).normal(size=(10, 4)).astype("f4")
    vectors[9] = 0
    with np.errstate(invalid="ignore"):
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    table = nn.Embedding.from_pretrained(torch.from_numpy(vectors))
    model = nn.Sequential(table, nn.Flatten(), nn.Linear(8, 2))
    for words in torch.tensor([[[1, 2]], [[4, 3]], [[5, 9]]]):
        logits = model(words)  # origin
        F.cross_entropy(logits, torch.tensor([1])).backward()
