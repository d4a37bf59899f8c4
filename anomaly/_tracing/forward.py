"""Judges what the forward pass does by itself: an accident under raise_on="any", and inference."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._blame.harm import gravest, spoiled_buffers
from .._blame.places import place_of
from .._blame.report import Circumstances
from .._module_tree import modules_in
from .._native.extension import native
from .._native.records import Finding, Trail
from .policy import Policy, scanning_policy
from .steps import steps

_SCORER_NAME = re.compile("Loss|Criterion|Metric")
_MAX_NESTING = 8


@_torch.uncompiled
def on_accident() -> None:
    findings = native.take_accident()
    if policy := scanning_policy():
        policy.judge(findings)


@_torch.uncompiled
def on_inference(module: nn.Module, output: Any) -> None:
    policy = scanning_policy()
    if policy is None or _is_scorer(module):
        return
    tensors = list(_tensors_in(output, _MAX_NESTING))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return  # It is training, with a part under no_grad. Backward will tell.
    findings = [
        Finding("output", value)
        for value in native.values_in(tensors)
        if value.trails[0].kind == "NaN" and not _is_expected(value.trails[0])
    ]
    if verdict := gravest(findings, check_inf=False):
        native.take_spoiled()  # one fault, one report
        policy.deliver(verdict, Circumstances(steps.current() or None))


def judge_leftovers(policy: Policy) -> None:
    """What no backward pass or step came to judge."""
    native.settle()
    policy.judge([*native.take_accident(), *spoiled_buffers()])


def drop_leftovers() -> None:
    """An exception has the user's attention, and a later block is not to answer for this one."""
    native.settle()
    native.take_accident()
    native.take_spoiled()


def _is_scorer(module: nn.Module | None) -> bool:
    """A loss or a metric over nothing is NaN, and says nothing about the model."""
    names = (each.__name__ for each in type(module).__mro__)
    return isinstance(module, _torch.Loss) or any(map(_SCORER_NAME.search, names))


def _is_expected(trail: Trail) -> bool:
    if trail.source == "ignored" or (trail.source == "constant" and not trail.computed):
        return True
    stack = place_of(trail.origin.site).stack if trail.origin else ()
    return any(map(_is_scorer, modules_in(stack)))


def _tensors_in(output: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif depth > 0:
        if isinstance(output, Mapping):
            parts = list(output.values())
        elif is_dataclass(output):
            parts = [getattr(output, field.name, None) for field in fields(output)]
        else:
            parts = list(output) if isinstance(output, list | tuple) else []
        for part in parts:
            yield from _tensors_in(part, depth - 1)
