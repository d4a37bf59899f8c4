"""Judges an optimizer's step: it is harm if a parameter gains a kind of non-finite value."""

import sys
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from .. import _torch
from .._blame.harm import gravest, spoiled_buffers
from .._blame.places import note_closure
from .._blame.report import Circumstances
from .._native.extension import native
from .._native.records import Evidence, Finding, Index, Sample
from .policy import Policy, in_force
from .steps import steps

# Always the same key, since torch.compile compiles a step again when the keys change.
_KEY = -0xA707


class _Watched:
    """What we know of one optimizer, with no reference to it that would keep it alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.name = f"{type(optimizer).__name__}.step"
        self.is_torchs_own = type(optimizer).__module__.startswith("torch.optim.")
        self.scanned_state = 0  # its address: loading a checkpoint replaces the state
        self.steps_taken = 0
        self.open_step: object = None


_watched: WeakKeyDictionary[Optimizer, _Watched] = WeakKeyDictionary()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = optimizer.param_groups
    return (
        groups[0]["params"] if len(groups) == 1 else [p for each in groups for p in each["params"]]
    )


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether a subclass's step has called its parent's, which runs the hooks again."""
    frame = sys._getframe(2).f_back
    while frame:
        if frame.f_code is _torch.OPTIMIZER_STEP and frame.f_locals["self"] is optimizer:
            return True
        frame = frame.f_back
    return False


@_torch.uncompiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling() or (policy := in_force.policy) is None:
        return
    watched = _watched.get(optimizer) or _watched.setdefault(optimizer, _Watched(optimizer))
    steps.saw_optimizer = True
    if not policy.options.check_nan or (not watched.is_torchs_own and _is_nested(optimizer)):
        return
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is not None:
        note_closure(closure)
    parameters, state = _parameters(optimizer), []
    if watched.scanned_state != id(optimizer.state):
        watched.scanned_state = id(optimizer.state)
        state = [optimizer.state.get(parameter, {}).values() for parameter in parameters]
    # With none of the user's code inside, the line to name is the step's whichever op goes wrong.
    as_a_whole = (
        watched.is_torchs_own
        and closure is None
        and policy.options.raise_on != "any"
        and not optimizer.defaults.get("differentiable")
        and not _torch.has_own_step_hooks(optimizer)
        and len(_torch.STEP_PRE_HOOKS) == len(_torch.STEP_POST_HOOKS) == 1
    )
    watched.open_step = native.begin_step(parameters, state, as_a_whole)


@_torch.uncompiled
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling() or (policy := in_force.policy) is None:
        return
    watched = _watched.get(optimizer)
    if watched is None or (not watched.is_torchs_own and _is_nested(optimizer)):
        return
    watched.steps_taken += 1
    is_first = watched.steps_taken > steps.taken  # of the optimizers that share this step
    steps.taken = max(steps.taken, watched.steps_taken)
    number = steps.first + steps.taken - 1
    step, watched.open_step = watched.open_step, None
    if step is not None:
        findings = native.finish_step(step, watched.name, _parameters(optimizer))
        if findings := findings + spoiled_buffers():
            _judge(policy, optimizer, findings, number)
    if is_first and policy.options.callbacks:
        policy.callbacks.step(number)


def _judge(policy: Policy, optimizer: Optimizer, findings: list[Finding], step: int) -> None:
    verdict = gravest(findings, policy.options.check_inf)
    if verdict is None:
        return None
    owner = verdict.finding.owner
    for group in optimizer.param_groups:
        for position, parameter in enumerate(group["params"]):
            if owner is not None and parameter is owner:
                settings = {
                    key: value for key, value in group.items() if not key.startswith("param")
                }
                name = group["param_names"][position] if "param_names" in group else None
                state_at = partial(
                    _evidence, parameter, optimizer.state.get(parameter, {}), settings
                )
                return policy.deliver(verdict, Circumstances(step, name, (), state_at, settings))
    return policy.deliver(verdict, Circumstances(step))


def _evidence(
    parameter: torch.Tensor, state: dict[str, Any], settings: dict[str, Any], index: Index | None
) -> list[Evidence]:
    """The parameter's state at the bad element, and the numbers that the update used."""
    evidence = []
    for name, each in state.items():
        is_plain = type(each) is torch.Tensor and each.layout == torch.strided
        if (
            index is not None
            and is_plain
            and each.shape == parameter.shape
            and each.is_floating_point()
        ):
            sample = Sample(
                each.dtype, tuple(each.shape), str(each.device), native.extents(each)[0]
            )
            evidence.append(Evidence(str(name), sample, (), each[index].item(), None, (), None, {}))
    for name in ("lr", "eps"):
        if isinstance(number := settings.get(name), int | float | torch.Tensor):
            evidence.append(Evidence(name, None, (), float(number), None, (), None, {}))
    return evidence


def install() -> None:
    _torch.STEP_PRE_HOOKS[_KEY] = _before_step
    _torch.STEP_POST_HOOKS[_KEY] = _after_step


def remove() -> None:
    _torch.STEP_PRE_HOOKS.pop(_KEY, None)
    _torch.STEP_POST_HOOKS.pop(_KEY, None)
    _watched.clear()
