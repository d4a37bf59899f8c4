"""Lets a step run again, and leaves no trace that it did."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import batch
from .buffers import BufferSnapshot, can_be_copied, write_back
from .randomness import RandomReader
from .roster import Roster
from .shadow import shadowed
from .surroundings import Surroundings

_LARGEST_ATTRIBUTE = 2**20  # elements, in a tensor that is neither parameter nor buffer

_replaying = False


def is_replaying() -> bool:
    """Whether a step is being run a second time, so that logging and metrics can be held back."""
    return _replaying


@contextmanager
def isolated(roster: Roster, surroundings: Surroundings) -> Iterator[None]:
    """Inside, gradients start from None, compiled code runs eagerly and DDP sends nothing."""
    global _replaying
    with ExitStack() as stack:
        random = RandomReader(surroundings.generators).read(roster)
        stack.callback(random.restore, torch.get_rng_state())
        reachable = Roster(nn.ModuleList([roster.modules[""], *surroundings.modules]), [])
        buffers = BufferSnapshot()
        buffers.take(reachable.slots)
        stack.callback(buffers.restore)
        for module in reachable.modules.values():
            stack.enter_context(_attributes_kept(module))
        for optimizer in surroundings.optimizers:  # a critic may be stepped inside the function
            stack.enter_context(shadowed(optimizer, "step", lambda *args, **kwargs: None))
        stack.enter_context(_gradients_set_aside(roster.parameters))
        stack.enter_context(shadowed(DistributedDataParallel, "forward", _forward_locally))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        was, _replaying = _replaying, True
        try:
            yield
        finally:
            _replaying = was


def _forward_locally(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if ddp.device_ids:
        args, kwargs = batch.moved_to(
            (args, kwargs), torch.device(ddp.device_type, ddp.device_ids[0])
        )
    return ddp.module(*args, **kwargs)


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """Counters, lists of outputs and the states of metrics are plain attributes."""
    attributes = vars(module)
    values = list(attributes.values())
    containers = [
        (value, value.copy())
        for value in (attributes, *values)
        if type(value) in (dict, list, set, deque)
    ]
    tensors = [
        (value, value.detach().clone())
        for value in values
        if isinstance(value, Tensor) and can_be_copied(value) and not value.requires_grad
        if value.numel() <= _LARGEST_ATTRIBUTE
    ]
    try:
        yield
    finally:
        for container, saved in containers:
            _refill(container, saved)
        for tensor, saved in tensors:
            write_back(tensor, saved)


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        # Never empty, for other threads may be reading it.
        for key in container.keys() - saved.keys():
            del container[key]
        container.update(saved)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


@contextmanager
def _gradients_set_aside(parameters: list[Tensor]) -> Iterator[None]:
    """Also those of any other leaf that backward reaches, such as a discriminator's weights."""
    aside: dict[Tensor, Tensor | None] = {}
    backward, thread = torch.autograd.backward, threading.get_ident()

    def set_aside(leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in aside:
                aside[leaf], leaf.grad = leaf.grad, None

    def backward_from_none(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            set_aside(_leaves_behind(tensors if isinstance(tensors, tuple | list) else [tensors]))
        backward(tensors, *args, **kwargs)

    try:
        set_aside(parameters)
        with shadowed(torch.autograd, "backward", backward_from_none):
            yield
    finally:
        for leaf, gradient in aside.items():
            leaf.grad = gradient


def _leaves_behind(roots: Any) -> list[Tensor]:
    pending = [root.grad_fn for root in roots if isinstance(root, Tensor)]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]  # type: ignore[union-attr]
    leaves = (getattr(node, "variable", None) for node in seen)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_leaf]
