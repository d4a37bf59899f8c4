"""Batches and random states as data that `torch.load(weights_only=True)` accepts, and back.

Numbers, text, None and lists stand for themselves. All else is a dict with a "type".
"""

import dataclasses
import sys
from collections import UserDict, namedtuple
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batch import attributes_of, is_numeric_array

_DEEPEST = 12
_ATOMS = (bool, int, float, str, type(None), torch.dtype, torch.device)


def pack(value: Any, lost: set[str], depth: int = _DEEPEST) -> Any:
    """What cannot be saved becomes None, and its class is added to `lost`."""

    def inner(item: Any) -> Any:
        return pack(item, lost, depth - 1)

    kind = type(value)
    named = {"class": [kind.__module__, kind.__qualname__]}
    if kind in _ATOMS:
        return value
    if isinstance(value, Tensor) and not hasattr(value, "to_local"):
        # A clone, since a view would be saved with all of its storage.
        data = (
            value.detach().as_subclass(Tensor) if value.layout is torch.strided else value.detach()
        )
        return {
            "type": "tensor",
            "data": data.to("cpu", copy=True),
            "device": value.device.type,
            "requires_grad": value.requires_grad,
        }
    if is_numeric_array(value):
        return {"type": "array", "data": torch.from_numpy(value.copy())}
    if isinstance(value, np.generic):
        return inner(value.item())
    if isinstance(value, torch.Generator):
        return {"type": "generator", "device": value.device.type, "data": value.get_state()}
    if depth > 0:
        if isinstance(value, list):
            return [inner(item) for item in value]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return {"type": "namedtuple", **named, "items": inner(value._asdict())}
        if isinstance(value, tuple):
            return {"type": "tuple", "items": [inner(item) for item in value]}
        if isinstance(value, Mapping):
            items = [[inner(key), inner(item)] for key, item in value.items()]
            return {"type": "dict", **named, "items": items}
        if (attributes := attributes_of(value)) is not None:
            return {"type": "object", **named, "items": inner(attributes)}
    lost.add(kind.__qualname__)
    return None


def unpack(packed: Any, device: torch.device) -> Any:
    """Tensors that were not on the CPU go to `device`. Imports nothing and calls no constructor."""
    if isinstance(packed, list):
        return [unpack(item, device) for item in packed]
    if not isinstance(packed, dict):
        return packed
    items: Any = unpack(packed.get("items"), device)
    where = "cpu" if packed.get("device") == "cpu" else device
    match packed["type"]:
        case "tensor":
            return packed["data"].to(where, copy=True).requires_grad_(packed["requires_grad"])
        case "array":
            return packed["data"].numpy().copy()
        case "generator":
            generator = torch.Generator(where)
            if generator.device.type == packed["device"]:
                generator.set_state(packed["data"].clone())
            return generator
        case "tuple":
            return tuple(items)
        case "namedtuple":
            kind = _loaded_class(*packed["class"])
            if issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(items):
                return tuple.__new__(kind, items.values())
            return namedtuple("Batch", items, rename=True)(*items.values())
        case "dict":
            is_wrapper = issubclass(_loaded_class(*packed["class"]), UserDict)
            return _Fields(items) if is_wrapper else dict(items)
        case "object":
            kind = _loaded_class(*packed["class"])
            if not dataclasses.is_dataclass(kind) or hasattr(kind, "__del__"):
                return SimpleNamespace(**items)
            carrier = object.__new__(kind)
            for name, item in items.items():
                object.__setattr__(carrier, name, item)
            return carrier
    raise ValueError(f"it holds data of the unknown type {packed['type']!r}")


class _Fields(dict[Any, Any]):
    """Stands in for a tokenizer's output, which is read by key or by attribute, and moved."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, device: Any) -> "_Fields":
        return _Fields({k: v.to(device) if isinstance(v, Tensor) else v for k, v in self.items()})


def _loaded_class(module: str, qualified_name: str) -> type[Any]:
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else object
