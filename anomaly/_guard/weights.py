"""Who spoiled a weight. The step that did it is gone, so this goes by what it left behind."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._causes import diagnose
from .._causes.clues import Clues, Operand
from .._facts import tensor_facts
from .._frames import excerpt_around, here
from .._module_tree import modules_around
from .._native.extension import native
from .._report.data import Frames, Harm, Input, Origin, Report, user_frame
from .roster import is_in_model
from .samples import non_finite
from .watch import Flaw

_WHEN = (
    "It began after an earlier check, which found the gradients finite: in clipping, or in the "
    "optimizer's step."
)
_ADVICE = "Skipping steps cannot mend weights. Go back to a checkpoint."


class StepWitness:
    """Notes where an optimizer is stepped, and which versions of the weights each step leaves."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._frames: Frames = ()
        self._versions: bytes | None = b""  # None if the steps cannot be seen
        try:
            self._hook: Any = optimizer.register_step_post_hook(self._after_step)
        except AttributeError:
            self._hook = self._versions = None

    def leave(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def report(self, flaw: Flaw, model: nn.Module) -> Report | None:
        """None if the weight was written by something else."""
        weight, name = flaw.tensor, flaw.name or ""
        assert weight is not None
        signs = self._signs(weight)
        if not weight.requires_grad or not (signs or self._was_last_to_write(weight)):
            return None
        facts, line = tensor_facts(weight), user_frame(self._frames)
        module = name.rpartition(".")[0] if is_in_model(name) else None
        operands = self._operands(weight, facts.index)
        origin = Origin(
            phase="optimizer",
            op=f"{type(self._optimizer).__name__}.step",
            module=module,
            frames=self._frames,
            kind=flaw.kind,
            tensor=facts,
            inputs=tuple(Input(each.name, each.value) for each in operands),
            name=name,
            excerpt=excerpt_around(line) if line else (),
        )
        harm = Harm("parameter", flaw.kind, name, tensor=facts)
        cause = diagnose(
            Clues(
                op=origin.op,
                actor="step",
                phase="optimizer",
                source="accident",
                kind=flaw.kind,
                dtype=weight.dtype,
                shape=facts.shape,
                counts=facts.counts,
                index=facts.index,
                pointwise=True,
                operands=operands,
                harm=harm,
                name=name,
                hyperparameters=dict(self._settings(weight)),
            )
        )
        notes = (_WHEN, *signs, _ADVICE)
        return Report(origin, harm, cause=cause, notes=notes, modules=modules_around(model, module))

    def _after_step(self, *_: Any) -> None:
        if is_dynamo_compiling():
            self._versions = None
            return
        self._frames = self._frames or here()
        self._versions = native.versions(self._optimizer.param_groups)

    def _was_last_to_write(self, weight: Tensor) -> bool:
        if self._versions is None:
            return True
        groups = self._optimizer.param_groups
        weights = (each for group in groups for each in group["params"])
        left, now = array("q", self._versions), array("q", native.versions(groups))
        return any(w is weight and a == b for w, a, b in zip(weights, left, now, strict=False))

    def _settings(self, weight: Tensor) -> dict[str, float]:
        groups: Sequence[dict[str, Any]] = self._optimizer.param_groups
        group = next((g for g in groups if any(each is weight for each in g["params"])), {})
        return {
            key: float(value)
            for key in ("lr", "eps")
            if isinstance(value := group.get(key), int | float | Tensor)
        }

    def _operands(self, weight: Tensor, index: tuple[int, ...] | None) -> tuple[Operand, ...]:
        """The optimizer's state at the first bad element, and its settings."""
        state = (
            Operand(str(key), each.dtype, tuple(each.shape), value=float(each[index]))
            for key, each in self._optimizer.state.get(weight, {}).items()
            if index is not None and type(each) is Tensor and each.layout is torch.strided
            if each.shape == weight.shape and each.is_floating_point()
        )
        return *state, *(Operand(key, value=value) for key, value in self._settings(weight).items())

    def _signs(self, weight: Tensor) -> list[str]:
        """That the optimizer did it, even if something else has written the weight since."""
        dtype = str(weight.dtype).removeprefix("torch.")
        settings = [
            f"The optimizer's {key} is {value:g}, which {dtype} cannot hold."
            for key, value in self._settings(weight).items()
            if not abs(value) <= torch.finfo(weight.dtype).max
        ]
        state = [
            f"The optimizer's {key} for this parameter is not finite either."
            for key, value in self._optimizer.state.get(weight, {}).items()
            if isinstance(value, Tensor) and non_finite([value])
        ]
        return settings + state
