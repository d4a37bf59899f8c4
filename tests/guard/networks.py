"""Small networks with faults that a batch can set off, and a loop to train them."""

import json

import torch
from torch import nn

import anomaly
from anomaly._report.data import user_frame

OVERFLOW = "scores = features.exp()"
KINK = "distance = (features - 1).square().sum(1).sqrt()"


class Head(nn.Module):
    def forward(self, hidden, features):
        scores = features.exp()
        return hidden * (scores / scores.sum(1, keepdim=True))[:, :1]


class Net(nn.Module):
    """A feature of 1000 overflows in forward, and a sample of all ones fails in backward."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.first = nn.Linear(4, 6)
        self.head = Head()
        self.rest = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))

    def forward(self, x):
        features = x * (1 + (self.gain - self.gain.detach()))
        distance = (features - 1).square().sum(1).sqrt()
        return self.rest(self.head(self.first(x), features)).square().mean() + distance.mean() / 100


def batch(seed=0, fault=None, sample=2):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))
    if fault == "forward":
        x[sample, 0] = 1000
    elif fault == "backward":
        x[sample] = 1
    elif fault == "input":
        x[sample, 1] = torch.nan
    return x


class Loop:
    def __init__(self, model=None, optimizer=None, **options):
        torch.manual_seed(0)
        self.model = Net() if model is None else model
        self.optimizer = optimizer or torch.optim.AdamW(self.model.parameters(), 0.01)
        self.reports, self.calls = [], []
        callbacks = [self.reports.append, *options.pop("callbacks", [])]
        self.guard = anomaly.Guard(self.model, self.optimizer, callbacks=callbacks, **options)

    def forward_backward(self, x):
        self.calls.append(anomaly.is_replaying())
        loss = self.model(x).mean()
        loss.backward()
        return loss

    def step(self, *batches):
        self.optimizer.zero_grad()
        for x in batches:
            self.guard.run(self.forward_backward, x)
        if go_on := self.guard.check():
            self.optimizer.step()
        return go_on


def source_of(report):
    return user_frame(report.origin.frames).source.strip()


def is_finite(model):
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def logged(logdir):
    lines = (logdir / "anomalies.jsonl").read_text().splitlines()
    return [anomaly.Report.from_dict(json.loads(line)) for line in lines]
