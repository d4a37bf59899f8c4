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
from .policy import Policy, in_force, scanning_policy, tell_of_own_failure
from .steps import steps

# Always the same key, since torch.compile compiles a step again when the keys change.
_KEY = -0xA707

_open_steps: WeakKeyDictionary[Optimizer, native.OptimizerStep] = WeakKeyDictionary()
# The address of the state that was last scanned. Loading a checkpoint replaces the state.
_scanned_state: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether a subclass's step has called its parent's, which runs the hooks again."""
    if _is_torchs_own(optimizer):
        return False
    frame = sys._getframe(2).f_back
    while frame and not (
        frame.f_code is _torch.OPTIMIZER_STEP and frame.f_locals["self"] is optimizer
    ):
        frame = frame.f_back
    return frame is not None


def _runs_no_user_code(optimizer: Optimizer) -> bool:
    """Then the line to name is the step's, whichever op goes wrong, and one scan is enough."""
    return (
        _is_torchs_own(optimizer)
        and not optimizer.defaults.get("differentiable")
        and not _torch.has_own_step_hooks(optimizer)
        and len(_torch.STEP_PRE_HOOKS) == len(_torch.STEP_POST_HOOKS) == 1
    )


@_torch.uncompiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    policy = scanning_policy()
    if policy is None or _is_nested(optimizer):
        return
    steps.begin_step(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is not None:
        note_closure(closure)
    parameters, state = _parameters(optimizer), []
    if _scanned_state.get(optimizer) != id(optimizer.state):
        _scanned_state[optimizer] = id(optimizer.state)
        state = [optimizer.state.get(parameter, {}).values() for parameter in parameters]
    as_a_whole = (
        closure is None and policy.options.raise_on != "any" and _runs_no_user_code(optimizer)
    )
    _open_steps[optimizer] = native.OptimizerStep(parameters, state, as_a_whole)


@_torch.uncompiled
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    policy = in_force.policy
    if policy is None or _is_nested(optimizer):
        return
    number, is_first = steps.end_step(optimizer)
    if step := _open_steps.pop(optimizer, None):
        findings = step.finish(f"{type(optimizer).__name__}.step", _parameters(optimizer))
        findings += spoiled_buffers()
        if findings:
            _judge(policy, optimizer, findings, number)
    if is_first:
        policy.callbacks.step(number)
    tell_of_own_failure()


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
    _open_steps.clear()
    _scanned_state.clear()
