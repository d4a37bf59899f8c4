"""What a report says about a tensor."""

import math

import torch

from ._native.extension import native
from ._native.records import Evidence, Scene
from ._report.data import TensorFacts


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def facts_of(seen: Scene | Evidence) -> TensorFacts | None:
    if seen.sample is None:
        return None
    dtype, shape, device, _ = seen.sample
    counts, largest = seen.counts, None
    if isinstance(seen, Evidence):
        counts = counts or dict.fromkeys(seen.kinds)
        largest = seen.largest if seen.largest is not None and math.isfinite(seen.largest) else None
    return TensorFacts(
        dtype_name(dtype), shape, device, counts, seen.first, largest, last_index=seen.last
    )


def tensor_facts(tensor: torch.Tensor) -> TensorFacts:
    for value in native.values_in([tensor]):
        if facts := facts_of(value.examine()):
            return facts
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return TensorFacts(dtype_name(tensor.dtype), shape, str(tensor.device))
