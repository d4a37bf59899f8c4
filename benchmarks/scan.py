"""The CPU scan's speed beside torch's own checks, from a call's overhead to memory's limit."""

import torch

import anomaly._native

from .measure import side_by_side
from .table import Cell, Table

SIZES = {"40 B": 40, "4 KB": 4 << 10, "256 KB": 256 << 10, "4 MB": 4 << 20, "256 MB": 256 << 20}
DTYPES = (torch.float32, torch.bfloat16)


def run(seconds: float) -> Table:
    """Each row takes about `seconds`. All three checks are called from Python."""
    method = anomaly._native.load().scan_method("cpu")
    return Table(
        f"The CPU scan ({method}, {torch.get_num_threads()} threads)",
        [
            "size",
            "dtype",
            "scan, GB/s",
            "isnan().any(), GB/s",
            "aminmax, GB/s",
            "speed-up on isnan().any()",
            "speed-up on aminmax",
        ],
        [_row(size, dtype, seconds) for dtype in DTYPES for size in SIZES],
    )


def _row(size: str, dtype: torch.dtype, seconds: float) -> list[Cell]:
    tally = anomaly._native.load().tally
    tensor = torch.randn(SIZES[size] // dtype.itemsize, dtype=dtype)
    checks = {
        "scan": lambda: tally([tensor]),
        "isnan": lambda: tensor.isnan().any(),
        "aminmax": tensor.aminmax,
    }
    timings = side_by_side(checks, seconds)
    return [
        size,
        str(dtype).removeprefix("torch."),
        *(tensor.nbytes / timings.seconds(check) / 1e9 for check in checks),
        timings.ratio("isnan", "scan"),
        timings.ratio("aminmax", "scan"),
    ]


if __name__ == "__main__":
    print(run(seconds=1.0))
