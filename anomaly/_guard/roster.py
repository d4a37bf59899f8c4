"""What a guard watches: the tensors of a model and its optimizers, by name."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native, _torch


class BufferSlot(NamedTuple):
    """A module may put another tensor in a buffer's place at any time."""

    table: dict[str, Tensor | None]  # the extension reads these two by position
    key: str
    name: str
    owner: nn.Module
    lazy: bool  # it has no values before the module's first input


class Roster:
    """Walking a model is slow, so this does it once, and can tell quickly if that still holds."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._optimizers, self._identities = optimizers, _native.load().identities
        self.modules = dict(model.named_modules())

        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self.name_of = names
        self.optimizer_of: dict[str, Optimizer] = {}
        for optimizer in optimizers:
            for number, group in enumerate(optimizer.param_groups):
                for position, parameter in enumerate(group["params"]):
                    outside_model = f"param_groups[{number}]['params'][{position}]"
                    self.optimizer_of[names.setdefault(parameter, outside_model)] = optimizer
        self.names = [name for tensor, name in names.items() if not _is_lazy(tensor)]
        self.parameters: list[Tensor] = [tensor for tensor in names if not _is_lazy(tensor)]

        self.slots: list[BufferSlot] = []
        self._tables: list[Any] = []
        self._buffer_tables: list[Any] = []
        for prefix, module in self.modules.items():
            children, parameters, buffers = _torch.tables_of(module)
            self.slots += [
                BufferSlot(buffers, key, f"{prefix}.{key}".lstrip("."), module, _is_lazy(tensor))
                for key, tensor in buffers.items()
            ]
            if isinstance(parameters, dict):  # a script module's tables are not, and never change
                self._tables += [children, parameters]
                self._buffer_tables.append(buffers)

        self.buffer_names = {slot.name for slot in self.slots}

        self.generators = [
            value
            for module in self.modules.values()
            for value in vars(module).values()
            if isinstance(value, torch.Generator)
        ]
        devices = {parameter.device for parameter in self.parameters}
        self.accelerators = sorted((d for d in devices if d.type not in ("cpu", "meta")), key=str)

        # A list of groups and each group's list. A glance at their sizes shows most changes.
        self.optimizer_lists = self._find_optimizer_lists()
        has_lazy = len(self.names) < len(names) or any(slot.lazy for slot in self.slots)
        self.optimizer_size = (
            sum(map(len, self.optimizer_lists)) if optimizers and not has_lazy else None
        )
        self._fingerprint = None if has_lazy else self._take_fingerprint()

    def is_current(self) -> bool:
        return self._take_fingerprint() == self._fingerprint

    def _find_optimizer_lists(self) -> list[list[Any]]:
        groups = [optimizer.param_groups for optimizer in self._optimizers]
        return groups + [group["params"] for each in groups for group in each]

    def _take_fingerprint(self) -> object:
        # This roster keeps every member alive, so no other object can take one's address.
        members = self._identities(self._tables, self._buffer_tables, self._find_optimizer_lists())
        return members, self.parameters and self.parameters[0].device

    def buffers(self) -> dict[str, Tensor]:
        return {slot.name: tensor for slot in self.slots if (tensor := held_in(slot)) is not None}


def held_in(slot: BufferSlot) -> Tensor | None:
    try:
        tensor = slot.table[slot.key]
    except KeyError:
        return None
    return None if _is_lazy(tensor) else tensor


def is_in_model(name: str) -> bool:
    """An optimizer may also hold tensors that the model does not, such as a loss's temperature."""
    return not name.startswith("param_groups[")


def _is_lazy(tensor: Any) -> bool:
    return type(tensor) is not Tensor and nn.parameter.is_lazy(tensor)
