"""The questions that the table asks of the clues, and the words that its sentences fill in.

A value that was not recorded reads as NaN, so that every comparison with it is false.
"""

import math
import re
from collections.abc import Iterator
from itertools import pairwise

import torch

from .._report.wording import number
from .clues import Clues, Operand

_PREFIXES = re.compile(r"^(\w+::)?_*(foreach_|special_|linalg_|native_)?")
_ALIASES = {
    "arccos": "acos",
    "arcsin": "asin",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "rsub": "sub",
    "float_power": "pow",
}
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum", "exp_inf")
_MARGINS = {torch.float16: "1e-3", torch.bfloat16: "1e-2"}


class Facts:
    def __init__(self, clues: Clues) -> None:
        self.clues = clues
        self.op = _plain_name(clues.op)
        self.kind = clues.kind
        self.nan, self.inf = clues.kind == "NaN", clues.kind != "NaN"
        self.half = clues.dtype == torch.float16
        self.dtype = str(clues.dtype).removeprefix("torch.")
        self.highest = _highest(clues.dtype)

    def operand(self, *names: str) -> Operand:
        """The first that has one of these names, or else one of which nothing is known."""
        found = (each for name in names for each in self.clues.operands if each.name == name)
        return next(found, Operand(""))

    def value(self, *names: str) -> float:
        """At the first bad element."""
        value = self.operand(*names).value
        return math.nan if value is None else value

    def tensors(self) -> Iterator[Operand]:
        return (each for each in self.clues.operands if each.dtype is not None)

    def given(self, kind: str = "Inf") -> bool:
        """Whether an operand holds this kind anywhere. "Inf" is either sign."""
        return any(held.endswith(kind) for each in self.clues.operands for held in _kinds(each))

    def called_by(self, part: str) -> bool:
        return any(part in caller.lower() for caller in self.clues.callers)

    def holds_negative(self, name: str) -> bool:
        operand = self.operand(name)
        return any(value < 0 for value in (*operand.values, operand.value or 0))

    @property
    def x(self) -> float:
        return self.value("self", "input")

    @property
    def finite(self) -> bool:
        """Whether the op was given nothing non-finite, as far as the first bad element goes."""
        # Those with no name are what a backward formula made along the way, or read unasked.
        named = [each for each in self.clues.operands if each.name]
        if self.clues.actor == "node" and self.clues.writer:
            return False
        if self.clues.pointwise and all(each.value is not None for each in named):
            return all(math.isfinite(each.value or 0) for each in named)
        return not any(_kinds(each) for each in named)

    @property
    def infinite_operands(self) -> int:
        return sum(bool({"+Inf", "-Inf"} & set(_kinds(each))) for each in self.clues.operands)

    @property
    def is_real(self) -> bool:
        return self.clues.dtype is not None and not self.clues.dtype.is_complex

    @property
    def is_narrowing(self) -> bool:
        return any(not _highest(each.dtype) <= self.highest for each in self.tensors())

    @property
    def has_boolean_mask(self) -> bool:
        return self.operand("mask").dtype == torch.bool and not self.is_huge

    @property
    def largest(self) -> float:
        return max((each.largest or 0 for each in self.tensors()), default=0)

    @property
    def is_huge(self) -> bool:
        """Whether the product of two of the op's inputs could overflow."""
        return self.largest > math.sqrt(self.highest)

    @property
    def divisor(self) -> float:
        return (
            self.x
            if self.op == "reciprocal"
            else self.value("tensor2", "other", "scalar", "scalars")
        )

    @property
    def is_empty(self) -> bool:
        return any(0 in each.shape for each in self.tensors())

    @property
    def reduced(self) -> float:
        """How many elements of the input went into each one of the output."""
        given, made = math.prod(self.operand("self", "input").shape), math.prod(self.clues.shape)
        return given / made if made else math.nan

    @property
    def adds_lowest(self) -> bool:
        return any(
            -self.highest in (each.value, -(each.largest or 0)) for each in self.clues.operands
        )

    @property
    def labels_all_ignored(self) -> bool:
        labels = self.operand("target")
        if labels.values:
            return set(labels.values) == {self.value("ignore_index")}
        # Finite scores and a mean leave no other way to NaN, unless the classes have weights.
        is_whole = labels.dtype is not None and not labels.dtype.is_floating_point
        unweighted = self.operand("weight").dtype is None
        return is_whole and unweighted and self.finite and self.largest < self.highest / 2

    @property
    def labels_weigh_nothing(self) -> bool:
        weightless = {n for n, weight in enumerate(self.operand("weight").values) if weight == 0}
        labels = set(self.operand("target").values) - {self.value("ignore_index")}
        return bool(labels) and labels <= weightless

    @property
    def has_a_label(self) -> bool:
        labels = self.operand("target")
        is_soft = labels.dtype is not None and labels.dtype.is_floating_point
        return is_soft or (bool(labels.values) and not self.labels_all_ignored)

    @property
    def has_tie(self) -> bool:
        """Among the singular values or eigenvalues of one matrix."""
        spectrum = self.operand("S", "eigenvalues", "L")
        size = spectrum.shape[-1] if spectrum.values and spectrum.shape else 1
        rows = (
            spectrum.values[start : start + size] for start in range(0, len(spectrum.values), size)
        )
        return any(low == high for row in rows for low, high in pairwise(sorted(row)))

    @property
    def is_root_of_zero(self) -> bool:
        return self.x == 0 and self.value("exponent") == 0.5

    @property
    def length(self) -> float:
        """Of the vector whose angle or norm was taken."""
        if self.op == "AngleBackward":
            return abs(self.x)
        if "Norm" not in self.op:
            return math.hypot(self.x, self.value("other"))
        return min(self.operand("result").values, default=math.nan)

    @property
    def power_of_length_underflows(self) -> bool:
        power = self.value("ord", "p") - 1 if "Norm" in self.op else 2
        # The reciprocal of that power is what has to fit.
        return self.length > 0 and -power * math.log(self.length) > math.log(self.highest)

    @property
    def is_gradient_sum(self) -> bool:
        return self.clues.actor == "sum" or self.op == "AccumulateGrad"

    @property
    def update_divides_by_zero(self) -> bool:
        if self.clues.actor == "step":
            return self.value(*_SECOND_MOMENTS) == 0
        # Torch's updates are functions such as _single_tensor_adam and _multi_tensor_adam.
        in_update = self.clues.phase == "optimizer" and self.called_by("_tensor_")
        if not in_update or self.op not in ("addcdiv", "div", "reciprocal"):
            return False
        # Without the values: only 0 / 0 is NaN, and no root but 0's has a reciprocal that is Inf.
        return self.divisor == 0 or (self.finite and (self.nan or self.op == "reciprocal"))

    @property
    def variance_cancelled(self) -> bool:
        if self.clues.actor != "step":
            return self.op == "sqrt" and self.called_by("rmsprop")
        square, mean = self.value("square_avg"), self.value("grad_avg")
        return square > 0 and square - mean * mean < square * 1e-6

    @property
    def eps(self) -> float:
        """The optimizer's."""
        eps = self.clues.hyperparameters.get("eps")
        return eps if isinstance(eps, int | float) else math.nan

    @property
    def spared_the_loss(self) -> bool:
        """Whether a value from the forward pass did its harm only by way of a backward function."""
        return self.clues.harm.victim in ("gradient", "result", "function")

    @property
    def was_masked_late(self) -> bool:
        """NaN that missed the loss was selected away. Inf that mul made NaN of met a 0."""
        if self.nan:
            return self.spared_the_loss
        hop = next((hop for hop in self.clues.path if hop.kind == "NaN"), None)
        return hop is not None and _plain_name(hop.op) == "mul"

    @property
    def written_unseen(self) -> bool:
        """By another rank or a CUDA graph, which says nothing against the data."""
        return self.clues.writer is not None and self.clues.writer[0] in ("collective", "capture")

    def words(self) -> dict[str, str]:
        return {
            "op": self.op.removesuffix("Backward").lower()
            if self.clues.actor == "node"
            else self.op,
            "kind": self.kind,
            "dtype": self.dtype,
            "highest": number(self.highest),
            "exp_limit": number(math.log(self.highest)),
            "wider": "float32" if self.half else "float64",
            "lr": number(self.value("lr")),
            "name": self.clues.name or "",
            # The smallest round numbers that this dtype can hold beside 0, and beside 1.
            "floor": "1e-4" if self.half else "1e-6",
            "margin": _MARGINS.get(self.clues.dtype or torch.float32, "1e-6"),
            "lost_epsilon": " In float16, an epsilon below 3e-08 is 0 too." if self.half else "",
        }


def _plain_name(op: str) -> str:
    """aten::_foreach_div_ is div, and DivBackward0 is DivBackward."""
    name = re.sub(r"(_|(?<=Backward)\d+)$", "", _PREFIXES.sub("", op))
    return _ALIASES.get(name, name)


def _highest(dtype: torch.dtype | None) -> float:
    if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
        return math.nan
    return torch.finfo(dtype).max


def _kinds(operand: Operand) -> tuple[str, ...]:
    if operand.dtype is None and operand.value is not None and not math.isfinite(operand.value):
        return (number(operand.value),)
    return operand.kinds
