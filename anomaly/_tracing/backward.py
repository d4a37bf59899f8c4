"""Judges a backward pass when the outermost one ends, and explains errors in it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch
from .._blame.harm import gravest, spoiled_buffers
from .._blame.notes import forward_traceback, torch_sentence
from .._blame.report import Circumstances
from .._errors import AnomalyError
from .._native.extension import native
from .._native.records import Finding
from .patches import Patch
from .policy import Policy, in_force, tell_of_own_failure
from .steps import steps


def _wrap(engine: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.uncompiled
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        policy = in_force.policy
        if policy is None or _torch.in_backward():
            return engine(roots, *args, **kwargs)
        gradients = args[0] if args else kwargs.get("grad_tensors", ())
        accumulates = kwargs.get("accumulate_grad", False)
        this_pass = native.BackwardPass(roots, gradients, accumulates)
        try:
            with this_pass:
                results = engine(roots, *args, **kwargs)
        except Exception as error:
            if (failed := this_pass.failed()) and not isinstance(error, AnomalyError):
                error.add_note(forward_traceback(failed))
            raise
        if policy.options.check_nan:
            try:
                _judge(policy, this_pass.finish(results or ()), this_pass.scaled())
            finally:
                if accumulates:
                    steps.count_pass()
        tell_of_own_failure()
        return results

    return run_backward


def _judge(policy: Policy, findings: list[Finding], scaled: bool) -> None:
    returned = [finding for finding in findings if finding.victim == "function"]
    harms = [*(finding for finding in findings if finding.victim != "function"), *spoiled_buffers()]
    if not harms and not returned:
        return
    first_nan = next(filter(None, (gravest([each]) for each in returned)), None)
    verdict = gravest(harms, policy.options.check_inf)
    if verdict is None and policy.options.raise_on != "harm" and not scaled:
        verdict = first_nan
    if verdict:
        notes = [torch_sentence(first_nan.finding)] if first_nan else []
        policy.deliver(verdict, Circumstances(steps.current(), notes=notes))


_patch = Patch(_torch.RUN_BACKWARD, _wrap)


def install() -> None:
    _patch.apply(torch.autograd)


def remove() -> None:
    _patch.undo()
