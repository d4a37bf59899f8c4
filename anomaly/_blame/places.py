"""Where a site is in the user's terms: its phase, and the stack that ends at the line to fix."""

from dataclasses import dataclass, replace
from functools import partial
from inspect import unwrap
from types import CodeType
from weakref import WeakSet

from .. import _torch
from .._frames import is_in_torch, is_library, is_ours
from .._native.records import Call, Site, Stack
from .._report.data import Phase

_closures: WeakSet[CodeType] = WeakSet()


@dataclass(frozen=True)
class Place:
    phase: Phase
    stack: Stack
    grad_calls: tuple[Stack, ...] = ()


def note_closure(closure: object) -> None:
    """What an optimizer's closure runs is forward and backward, though it is inside the step."""
    while isinstance(closure, partial):
        closure = closure.func
    for candidate in (closure, type(closure).__call__):
        if callable(candidate) and (code := getattr(unwrap(candidate), "__code__", None)):
            _closures.add(code)
            return


def place_of(site: Site) -> Place:
    is_node = site.actor == "node"
    if site.within is None:
        if is_node:
            return Place("backward", site.stack or site.pass_call)
        return Place(_phase_at(site.stack, "forward"), site.stack)

    outer = place_of(site.within)
    inner = _since_backward_began(site.stack)
    if _is_recomputation(inner):
        return Place("backward" if is_node else "forward", _up_to_checkpoint(outer.stack) + inner)
    phase = "backward" if is_node else _phase_at(inner, "backward")
    if any(not is_library(call.code.co_filename) for call in inner):  # a hook or a custom backward
        return Place(phase, outer.stack + inner)
    if is_node:
        return Place(phase, outer.stack, (*outer.grad_calls, site.within.pass_call))
    return replace(outer, phase=phase)


def _phase_at(stack: Stack, phase: Phase) -> Phase:
    for call in stack:
        if _starts_backward(call):
            phase = "backward"
        elif call.code is _torch.OPTIMIZER_STEP or _adjusts_gradients(call):
            phase = "optimizer"
        elif phase == "optimizer" and (call.code in _closures or call.code is _torch.MODULE_CALL):
            phase = "forward"
    return phase


def _adjusts_gradients(call: Call) -> bool:
    name = call.code.co_name
    return (
        "clip_grad" in name
        or (name == "unscale_" and "Scaler" in call.code.co_qualname)
        or (is_in_torch(call, "nn", "utils", "clip_grad.py"))
    )


def _starts_backward(call: Call) -> bool:
    return call.code.co_name == "run_backward" and is_ours(call)


def _since_backward_began(stack: Stack) -> Stack:
    """On a device's own thread that is the whole stack."""
    starts = [position for position, call in enumerate(stack) if _starts_backward(call)]
    return stack[starts[-1] + 1 :] if starts else stack


def _is_checkpoint(call: Call) -> bool:
    in_function = call.code.co_qualname.endswith(
        ("CheckpointFunction.forward", "CheckpointFunction.backward")
    )
    return in_function or is_in_torch(call, "utils", "checkpoint.py")


def _is_recomputation(inner: Stack) -> bool:
    return any(_is_checkpoint(call) for call in inner)


def _up_to_checkpoint(stack: Stack) -> Stack:
    entries = [position for position, call in enumerate(stack) if _is_checkpoint(call)]
    return stack[: entries[-1] + 1] if entries else stack
