"""Which sample of a batch is at fault, where that is plain."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import _native
from .._report.data import Origin


def non_finite(tensors: list[Tensor]) -> list[Tensor]:
    _, flawed = _native.load().survey([], tensors)
    return [tensors[index] for index, *_ in flawed]


def guilty_sample(origin: Origin, batch: list[Tensor], weights: Iterable[Tensor]) -> int | None:
    """Samples lie along the first dimension, if the batch's tensors agree on its size."""
    batch = [t for t in batch if type(t) is Tensor and t.layout is torch.strided and t.dim()]
    sizes = [tensor.size(0) for tensor in batch]
    size = max(sizes, key=sizes.count, default=None)
    made = origin.tensor
    if size in (None, 1) or origin.name or origin.phase not in ("input", "forward", "backward"):
        return None
    if origin.phase == "input" and (bad := non_finite(batch)):
        # Another tensor may hold a mask, or NaN for missing values.
        bad = [tensor for tensor in bad if made and tensor.shape == made.shape] or bad
        if any(tensor.size(0) != size for tensor in bad):
            return None
        rows = {row for tensor in bad for row in _bad_rows(tensor)}
        return rows.pop() if len(rows) == 1 else None
    if not (made and made.index and made.shape[0] == size):
        return None
    shaped_like_a_weight = any(weight.shape == made.shape for weight in weights)
    if shaped_like_a_weight and all(tensor.shape != made.shape for tensor in batch):
        return None
    is_one_row = made.last_index and made.last_index[0] == made.index[0]
    return made.index[0] if is_one_row else None


def _bad_rows(tensor: Tensor) -> list[int]:
    finite = tensor.detach().isfinite().reshape(tensor.size(0), -1).all(1)
    rows: list[int] = finite.logical_not().nonzero().flatten().tolist()
    return rows
