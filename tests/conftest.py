import pytest
import torch

torch.set_num_threads(1)  # Tests run side by side, and their tensors are small.


@pytest.fixture(autouse=True)
def _distributions_validate():
    """The first torch.compile of a process switches this off for good."""
    torch.distributions.Distribution.set_default_validate_args(True)
