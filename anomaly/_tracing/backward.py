"""Judges a backward pass when the outermost one ends, and explains errors in it."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .._blame.harm import gravest, spoiled_buffers
from .._blame.notes import forward_traceback, torch_sentence
from .._blame.report import Circumstances
from .._errors import AnomalyError
from .._native.extension import native
from .._native.records import Finding, Site
from .patches import Patch
from .policy import Policy, in_force, tell_of_own_failure
from .steps import steps


def _wrap(engine: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.uncompiled
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        policy = in_force.policy
        if policy is None or not args or _torch.in_backward():
            return engine(*args, **kwargs)
        gradients = args[1] if len(args) > 1 else kwargs.get("grad_tensors", ())
        accumulates = kwargs.get("accumulate_grad", False)
        results, findings, scaled = native.run_pass(
            engine, args, kwargs, gradients, accumulates, _add_forward_traceback
        )
        step = steps.current()
        steps.saw_pass |= accumulates
        if policy.options.check_nan and (findings := findings + spoiled_buffers()):
            _judge(policy, findings, scaled, step)
        tell_of_own_failure()
        return results

    return run_backward


def _add_forward_traceback(error: BaseException, failed: Site) -> None:
    if isinstance(error, Exception) and not isinstance(error, AnomalyError):
        error.add_note(forward_traceback(failed))


def _judge(policy: Policy, findings: list[Finding], scaled: bool, step: int | None) -> None:
    returned = [finding for finding in findings if finding.victim == "function"]
    harms = [finding for finding in findings if finding.victim != "function"]
    first_nan = next(filter(None, (gravest([each]) for each in returned)), None)
    verdict = gravest(harms, policy.options.check_inf)
    if verdict is None and policy.options.raise_on != "harm" and not scaled:
        verdict = first_nan
    if verdict:
        notes = [torch_sentence(first_nan.finding)] if first_nan else []
        policy.deliver(verdict, Circumstances(step, notes=notes))


_patch = Patch(_torch.RUN_BACKWARD, _wrap)


def install() -> None:
    _patch.apply(torch.autograd)


def remove() -> None:
    _patch.undo()
