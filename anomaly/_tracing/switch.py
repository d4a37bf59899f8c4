"""Puts a policy in force, or takes everything out again."""

from .. import _torch
from .._ignore import tell_extension
from .._native.extension import native
from . import backward, compiled, forward, optimizer, uncaught
from .policy import Policy, in_force, tell_of_own_failure
from .steps import steps

_HOOKS = (backward, compiled, optimizer, uncaught)

native.connect(_torch.MODULE_CALL, forward.on_accident, forward.on_inference)


def switch_to(policy: Policy | None) -> None:
    was_on, in_force.policy = in_force.policy is not None, policy
    if policy is None:
        if was_on:
            native.switch_off()
            for hooks in _HOOKS:
                hooks.remove()
            tell_of_own_failure()
        return
    if not was_on:
        steps.restart()
        for hooks in _HOOKS:
            hooks.install()
    tell_extension()  # it may have been loaded inside an ignore() block
    options = policy.options
    any_accident = options.check_nan and options.raise_on == "any"
    # Waiting for the device after each op is slow, but finds the op's tensors still there.
    prompt = any_accident or policy.collected is not None
    native.switch_on(options.check_nan, options.check_inf, any_accident, prompt)
