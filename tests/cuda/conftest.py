import pytest
import torch

import anomaly._native


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """A test that needs nothing of CUDA's own runs on the CPU too, so that it cannot rot."""
    return torch.device(request.param)


@pytest.fixture
def native():
    return anomaly._native.load()


@pytest.fixture
def training(device):
    """A small model with a buffer and dropout, its optimizer, and a batch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(16, 32),
        torch.nn.BatchNorm1d(32),
        torch.nn.ReLU(),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(32, 4),
    ).to(device)
    return model, torch.optim.AdamW(model.parameters()), torch.randn(8, 16, device=device)
