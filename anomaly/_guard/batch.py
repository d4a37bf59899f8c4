"""Batches, which are tensors in any nest of containers."""

import copy
import dataclasses
import random
from collections import UserDict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Anything larger is more likely a whole data set than a batch, and is kept by reference.
_LARGEST_COPY = 2**24  # elements
_DEEPEST = 8  # also ends a cycle
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})


def copy_of(batch: Any) -> Any:
    """Shares no memory and no graph with the batch, so that the user may do anything to it."""
    return map_leaves(batch, _copy_leaf)


def moved_to(batch: Any, device: torch.device) -> Any:
    return map_leaves(batch, lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf)


def tensors_in(batch: Any) -> list[Tensor]:
    return [
        leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf.copy())
        for leaf in _leaves(batch)
        if isinstance(leaf, Tensor) or is_numeric_array(leaf)
        if not isinstance(leaf, nn.Parameter)
    ]


def holds_iterator(batch: Any) -> bool:
    return any(isinstance(leaf, Iterator) for leaf in _leaves(batch))


def is_numeric_array(value: Any) -> bool:
    """Whether it is an array that torch can hold."""
    return (
        isinstance(value, np.ndarray)
        and value.dtype.char in "?bBhHiIlLefdFD"
        and value.dtype.isnative
    )


def map_leaves(value: Any, convert: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """Rebuilds the containers around what `convert` makes of everything but numbers and text."""
    kind = type(value)
    if kind is Tensor or not depth:
        return convert(value)
    if kind in _ATOMS:
        return value
    if kind is list or kind is tuple:
        if len(value) > 64 and _ATOMS.issuperset(map(type, value)):
            return kind(value)
        return kind([map_leaves(item, convert, depth - 1) for item in value])
    if kind is dict:
        return {key: map_leaves(item, convert, depth - 1) for key, item in value.items()}
    try:
        rebuilt = _rebuild(value, lambda item: map_leaves(item, convert, depth - 1))
    except Exception:  # a class of the user's that does not want to be copied
        rebuilt = None
    return convert(value) if rebuilt is None else rebuilt


def attributes_of(value: Any) -> dict[str, Any] | None:
    """None unless the object is there to carry data, unlike a model, a scaler or a logger."""
    if isinstance(value, Tensor | nn.Module | type) or hasattr(type(value), "__del__"):
        return None
    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value):
        return attributes | {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    carries = isinstance(value, SimpleNamespace) or any(
        isinstance(item, Tensor) and not name.startswith("_") for name, item in attributes.items()
    )
    return attributes if carries else None


def _rebuild(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), map(convert, value))
    if isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = convert(item)
        return mapping
    if (attributes := attributes_of(value)) is None:
        return None
    carrier = copy.copy(value)
    for name, item in attributes.items():
        object.__setattr__(carrier, name, convert(item))
    return carrier


def _leaves(batch: Any) -> list[Any]:
    leaves = []

    def collect(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(batch, collect)
    return leaves


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if not leaf.requires_grad:
            return leaf.clone() if leaf.numel() <= _LARGEST_COPY else leaf
        if isinstance(leaf, nn.Parameter):
            return leaf
        return _copy_leaf(leaf.detach()).requires_grad_()
    if isinstance(leaf, np.ndarray) and leaf.size <= _LARGEST_COPY:
        return leaf.copy()
    if isinstance(leaf, torch.Generator):
        return leaf.clone_state()
    if type(leaf) in (np.random.Generator, np.random.RandomState, random.Random):
        return copy.deepcopy(leaf)
    return leaf
