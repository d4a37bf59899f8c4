"""Who spoiled a weight. The step that did it is gone, so this goes by what it left behind."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._facts import tensor_facts
from .._frames import here
from .._native.extension import native
from .._report.data import Frames, Harm, Input, Origin, Report
from .roster import is_in_model
from .samples import non_finite
from .watch import Flaw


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

    def report(self, flaw: Flaw) -> Report | None:
        """None if the weight was written by something else."""
        weight, name = flaw.tensor, flaw.name or ""
        assert weight is not None
        clues = self._clues(weight)
        if not weight.requires_grad or not (clues or self._was_last_to_write(weight)):
            return None
        facts = tensor_facts(weight)
        origin = Origin(
            "optimizer",
            f"{type(self._optimizer).__name__}.step",
            name.rpartition(".")[0] if is_in_model(name) else None,
            self._frames,
            flaw.kind,
            facts,
            tuple(Input(key, value) for key, value in self._settings(weight).items()),
            flaw.name,
        )
        timing = (
            "The gradients were finite when they were checked, so this began after an earlier "
            "check: in clipping or in the optimizer step."
        )
        advice = "Skipping steps cannot mend weights. Go back to a checkpoint."
        harm = Harm("parameter", flaw.kind, flaw.name, tensor=facts)
        return Report(origin, harm, notes=(timing, *clues, advice))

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
            for key in ("lr", "eps", "weight_decay")
            if isinstance(value := group.get(key), int | float | Tensor)
        }

    def _clues(self, weight: Tensor) -> list[str]:
        settings, state = self._settings(weight), self._optimizer.state.get(weight, {})
        dtype = str(weight.dtype).removeprefix("torch.")
        clues = [
            f"The optimizer's {key} is {value:g}, which {dtype} cannot hold."
            for key, value in settings.items()
            if math.isnan(value) or abs(value) > torch.finfo(weight.dtype).max
        ]
        if (eps := settings.get("eps")) is not None and not torch.tensor(eps, dtype=weight.dtype):
            clues.append(
                f"eps={eps:g} is 0 in {dtype}, so a tiny gradient divides by zero. Raise eps, or "
                "keep the weights in float32 and use autocast."
            )
        clues += [
            f"The optimizer's {key} for this parameter is not finite either."
            for key, value in state.items()
            if isinstance(value, Tensor) and non_finite([value])
        ]
        return clues
