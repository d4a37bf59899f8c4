"""A copy of a model's buffers, to go back to."""

from collections import defaultdict
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .. import _native, _torch
from .roster import BufferSlot, held_in

# Larger tables of integers are quantized weights. They do not change, and there is no room for two.
_LARGEST_INTEGER_TABLE = 2**20  # elements
_SETTINGS = (bool, int, float, type(None))


class BufferSnapshot:
    """Can be taken again and again, and then reuses its memory.

    It copies every time: batch_norm and writes through `.data` leave no trace in a version counter.
    """

    def __init__(self) -> None:
        self.slots: list[BufferSlot] = []
        self._held: list[Tensor | None] = []
        self._copies: list[Tensor | None] = []  # like the two above, one for each slot
        self._layout: list[Any] = []
        self._alike: list[tuple[list[int], list[Any]]] = []  # what one fused copy can do
        self._owners: tuple[list[BufferSlot], list[nn.Module]] = [], []  # and whose slots they are
        self._attributes: dict[int, dict[str, Any]] = {}
        self._copy_simple = _native.load().copy_buffers

    def take(self, slots: list[BufferSlot]) -> None:
        self.slots = slots
        if not slots:
            return
        if self._owners[0] is not slots:
            owners = {id(slot.owner): slot.owner for slot in slots}.values()
            self._owners = slots, [each for each in owners if not _is_torchs_own(each)]
            self._copies, self._layout = [None] * len(slots), []
        self._attributes = {id(owner): vars(owner).copy() for owner in self._owners[1]}
        self._held = self._copy_simple(slots, self._copies) or self._copy_any()

    def release(self) -> None:
        """A buffer that was replaced may have a graph, which must not outlive the step."""
        self.slots, self._held, self._attributes = [], [], {}

    def values(self) -> dict[str, Tensor]:
        pairs = zip(self.slots, self._copies, strict=False)
        return {slot.name: saved for slot, saved in pairs if saved is not None}

    def restore(self) -> None:
        for slot, tensor, saved in zip(self.slots, self._held, self._copies, strict=False):
            now = held_in(slot)
            if tensor is None and slot.lazy:
                continue
            shape = None if saved is None else saved.shape
            if _is_copied(now) and now.shape != shape:
                self._restore_settings(slot)
            if now is not tensor:
                slot.table[slot.key] = tensor
            if tensor is not None and saved is not None:
                write_back(tensor, saved)

    def _restore_settings(self, slot: BufferSlot) -> None:
        """A module that grows a cache also notes its size, and the two must go back together."""
        before = self._attributes.get(id(slot.owner), {}).items()
        vars(slot.owner).update({k: value for k, value in before if isinstance(value, _SETTINGS)})

    def _copy_any(self) -> list[Tensor | None]:
        held = [held_in(slot) for slot in self.slots]
        layout = [(t.shape, t.dtype, t.device) if _is_copied(t) else None for t in held]
        if layout != self._layout:
            self._allocate(held, layout)
        with torch.no_grad():
            for positions, copies in self._alike:
                _torch.copy_each(copies, [held[position] for position in positions])
        return held

    def _allocate(self, held: list[Tensor | None], layout: list[Any]) -> None:
        self._layout, self._copies = layout, [None] * len(held)
        alike = defaultdict(list)
        for position, tensor in enumerate(held):
            if _is_copied(tensor):
                with torch.inference_mode(False):
                    self._copies[position] = torch.empty_like(tensor, requires_grad=False)
                alike[tensor.dtype, tensor.device].append(position)
        self._alike = [(group, [self._copies[i] for i in group]) for group in alike.values()]


def write_back(tensor: Tensor, saved: Tensor) -> None:
    """Leaves alone what has not changed, which may be read-only, expanded or part of a graph."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if (tensor.shape, tensor.dtype, tensor.device) != (saved.shape, saved.dtype, saved.device):
            tensor.data = saved.clone()
        elif not torch.equal(_bytes_of(tensor), _bytes_of(saved)):
            tensor.detach().copy_(saved)


def can_be_copied(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _is_copied(tensor: Tensor | None) -> TypeGuard[Tensor]:
    if tensor is None or not can_be_copied(tensor):
        return False
    return tensor.is_floating_point() or tensor.numel() <= _LARGEST_INTEGER_TABLE


def _is_torchs_own(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
