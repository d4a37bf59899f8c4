"""What people would use instead of us, as context managers that raise when they find a fault."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class NonFiniteOutputError(RuntimeError):
    pass


def torch_mode() -> contextlib.AbstractContextManager[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
        return torch.autograd.detect_anomaly()


@contextlib.contextmanager
def underflow_overflow(model: nn.Module | None = None) -> Iterator[None]:
    """transformers' DebugUnderflowOverflow, on `model` or else on every module that is called."""
    from transformers.debug_utils import DebugUnderflowOverflow

    debuggers: dict[nn.Module, Any] = {}

    def watch(module: nn.Module, *_: Any) -> None:
        if module not in debuggers:
            debuggers.update(dict.fromkeys(module.modules(), DebugUnderflowOverflow(module)))

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if model is None:
            stack.enter_context(register_module_forward_pre_hook(watch))
        else:
            watch(model)
        try:
            yield
        finally:  # it keeps no handles to its hooks
            for module in debuggers:
                for key, hook in list(module._forward_hooks.items()):
                    if isinstance(getattr(hook, "__self__", None), DebugUnderflowOverflow):
                        del module._forward_hooks[key]


def check_each_op(check_inf: bool = True) -> TorchDispatchMode:
    return _CheckEachOp(check_inf)


class _CheckEachOp(TorchDispatchMode):
    """As a careful user would write it: it passes over views, fresh memory and odd tensors."""

    def __init__(self, check_inf: bool) -> None:
        super().__init__()
        self._check_inf = check_inf

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.is_view or "empty" in op.__name__:
            return result
        # The optimizers' foreach ops write to their first argument, and return nothing.
        for output in tree_leaves(args[:1] if result is None else result):
            if _is_checkable(output) and self._is_bad(output):
                raise NonFiniteOutputError(f"{op} gave a non-finite value")
        return result

    def _is_bad(self, tensor: torch.Tensor) -> bool:
        return bool(~tensor.isfinite().all() if self._check_inf else tensor.isnan().any())


def _is_checkable(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and (value.is_floating_point() or value.is_complex())
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value._is_zerotensor())
    )
