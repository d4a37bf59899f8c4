"""Every private part of torch's Python that we use. tests/core/test_assumptions.py pins each."""

import contextlib
from collections.abc import Callable, MutableMapping
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._contextlib import context_decorator

F = TypeVar("F", bound=Callable[..., Any])

# Each call of a module has a frame of this code, with the module as `self`.
MODULE_CALL: CodeType = torch.nn.Module._wrapped_call_impl.__code__
# Each optimizer step has a frame of this code, which runs the hooks too.
OPTIMIZER_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(print).__code__
# backward() and grad() both call this attribute of torch.autograd.
RUN_BACKWARD = "_engine_run_backward"
# All code that inductor made runs through this class's __call__(inputs), which empties `inputs`.
COMPILED_GRAPH = ("torch._inductor.output_code", "CompiledFxGraph")

STEP_PRE_HOOKS: MutableMapping[Any, Any] = _global_optimizer_pre_hooks
STEP_POST_HOOKS: MutableMapping[Any, Any] = _global_optimizer_post_hooks
Loss = torch.nn.modules.loss._Loss

_SAVED_NUMBERS = ("_saved_exponent", "_saved_ord", "_saved_p", "_saved_other", "_saved_eps")


def uncompiled(function: F) -> F:
    """Keeps torch.compile from taking up the function or its callees, without importing dynamo."""
    assert isinstance(function, FunctionType)
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def decorated(function: F, context: Callable[[], Any]) -> F:
    """Runs each call, or each turn of a generator, in a new `context()`."""
    wrapped: F = context_decorator(context, function)
    return wrapped


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_own_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def wrap_future_steps(wrap: Callable[[Any], Any]) -> None:
    """Puts `wrap` around the step, hooks and all, of each optimizer class not yet in use."""
    optimizer: Any = torch.optim.Optimizer
    add_hooks = optimizer.profile_hook_step
    optimizer.profile_hook_step = staticmethod(lambda step: wrap(add_hooks(step)))


def mutated_inputs(compiled_graph: Any) -> list[int]:
    return list(compiled_graph.mutated_input_idxs)


def unwrap(tensor: torch.Tensor) -> list[object] | None:
    """What is inside a functorch wrapper or a subclass. None if there is no telling."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return [torch._C._functorch.get_unwrapped(tensor)]
    if type(tensor).__name__ == "AsyncCollectiveTensor" and not getattr(tensor, "completed", False):
        return []  # Still being written. It is scanned when an op reads it.
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return [getattr(tensor, name) for name in flatten()[0]]
    names = [*vars(tensor), *getattr(tensor, "__slots__", ())]
    held = [getattr(tensor, name, None) for name in names]
    return [each for each in held if isinstance(each, torch.Tensor) and each is not tensor] or None


def saved_by(node: Any) -> list[tuple[str, torch.Tensor | float]]:
    """What a backward function saved. It never unpacks, which could recompute a checkpoint."""
    saved: list[tuple[str, torch.Tensor | float]] = []
    for attribute in dir(node):
        with contextlib.suppress(RuntimeError):  # it has been freed
            if attribute.startswith("_raw_saved_"):
                name, raw = attribute.removeprefix("_raw_saved_"), getattr(node, attribute)
                for each in raw if isinstance(raw, tuple) else [raw]:
                    # Torch 2.9 shows neither the hook nor the data.
                    if not getattr(each, "unpack_hook", True) and each.data is not None:
                        saved.append((name, each.data))
            elif attribute in _SAVED_NUMBERS and not hasattr(type(node), f"_raw{attribute}"):
                number = getattr(node, attribute)
                if isinstance(number, int | float):
                    saved.append((attribute.removeprefix("_saved_"), float(number)))
    return saved


# What Guard needs

# The name under which torch.compile's wrapper holds the module.
COMPILED_CHILD = "_orig_mod"


def tables_of(module: torch.nn.Module) -> tuple[Any, Any, Any]:
    """Its own children, parameters and buffers, by name. Live dicts, but for a script module."""
    return module._modules, module._parameters, module._buffers


def copy_each(targets: list[torch.Tensor], sources: list[Any]) -> None:
    torch._foreach_copy_(targets, sources)


def call_within(module: torch.nn.Module, function: Callable[[], Any]) -> Any:
    """Calls `function` under a MODULE_CALL frame of `module`, and runs none of its hooks."""
    own = vars(module)

    def instead_of_forward() -> Any:
        del own["_call_impl"]
        own["_compiled_call_impl"] = compiled
        return function()

    compiled = module._compiled_call_impl
    own.update(_call_impl=instead_of_forward, _compiled_call_impl=None)
    return module._wrapped_call_impl()


def scale_in_gradients(scaler: Any, optimizers: list[Any]) -> torch.Tensor | None:
    """A GradScaler's scale, with no wait for the device. None if it has unscaled the gradients."""
    states = getattr(scaler, "_per_optimizer_states", {})
    stages = (states[id(each)]["stage"] for each in optimizers if id(each) in states)
    unscaled = any(stage.name == "UNSCALED" for stage in stages)
    return None if unscaled else getattr(scaler, "_scale", None)


def forget_unscaling(scaler: Any, optimizers: list[Any]) -> None:
    """Does what `scaler.update()` does for the next `unscale_`, and leaves the scale alone."""
    for optimizer in optimizers:
        getattr(scaler, "_per_optimizer_states", {}).pop(id(optimizer), None)
