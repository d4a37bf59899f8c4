"""The causes. The first rule that fits wins, so a special case goes above the general one.

To add one, write a rule here and a section with the same id in docs/causes.md, whose example the
tests run before and after its fix. A rule may claim only what its `ops` and its `when` prove.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .facts import Facts
from .ops import (
    ANY,
    ARITHMETIC,
    ARITHMETIC_BACKWARD,
    ATTENTIONS,
    CLASS_LOSSES,
    LOGS,
    LOGS_BACKWARD,
    MEAN_LOSSES,
    NORMALIZATIONS,
    NORMS,
    NORMS_BACKWARD,
    PRODUCTS,
    SOFTMAXES,
    SPREADS,
)


@dataclass(frozen=True)
class Rule:
    id: str
    ops: str  # plain names, separated by spaces; ANY for all
    when: Callable[[Facts], bool]
    text: str  # this and `fix` may use Facts.words
    fix: str
    # How the value came to be. An "accident" is an op whose inputs did not hold it already.
    sources: tuple[str, ...] = ("accident",)

    def fits(self, facts: Facts) -> bool:
        is_op = self.ops == ANY or facts.op in self.ops.split()
        return is_op and facts.clues.source in self.sources and self.when(facts)


def _overflowed(f: Facts) -> bool:
    if not f.finite:
        return False
    if f.op in ("div", "reciprocal", "addcdiv"):
        return f.inf and abs(f.divisor) > 0
    if f.op == "pow":
        return f.inf and (abs(f.x) > 0 or f.value("exponent") > 0)
    if f.op in f"{NORMALIZATIONS} scaled_dot_product_attention".split():
        return f.is_huge and not f.half  # which they widen inside
    # A product gives NaN where overflows of both signs meet in one sum.
    return f.op in ARITHMETIC.split() and (f.inf or f.op in PRODUCTS.split())


def _gradient_overflowed(f: Facts) -> bool:
    if f.op == "DivBackward":
        return f.inf and f.finite and abs(f.value("other")) > 0
    if f.op in f"{LOGS_BACKWARD} PowBackward".split():
        return f.inf and f.finite and abs(f.x) > 0
    return f.inf and f.finite and f.op in ARITHMETIC_BACKWARD.split()


def _clipping_norm_overflowed(f: Facts) -> bool:
    if not (f.called_by("clip_grad") or f.called_by("get_total_norm")):
        return False
    # With max_norm=inf, the factor is the reciprocal of the norm times Inf.
    return f.nan and f.given() if f.op == "mul" else f.inf and f.finite


_WHERE_TRAP = "The gradient is 0 here, as where a mask drops a value, but the slope is infinite."
_WHERE_TRAP_FIX = (
    "Make the input safe before the op, as in torch.where(ok, x, 1), and not after it."
)
_UNTIE = "Add a small diagonal whose entries differ. A multiple of the identity keeps a tie."

RULES = (
    # From outside
    Rule(
        "uninitialized-memory",
        ANY,
        lambda f: f.clues.writer is not None and f.clues.writer[0] == "allocation",
        "This memory came from torch.empty or the like, and no traced op had filled it.",
        "Initialize it before it is read, as with nn.init.normal_.",
        ("outside",),
    ),
    Rule(
        "bad-weights",
        ANY,
        lambda f: f.clues.name is not None and not f.written_unseen,
        "{name} already held {kind}: it was loaded or converted so, or went bad before tracing.",
        "Load an earlier checkpoint, or reset this layer.",
        ("outside",),
    ),
    Rule(
        "masked-too-late",
        ANY,
        lambda f: f.clues.phase == "input" and not f.written_unseen and f.was_masked_late,
        "The data holds {kind}, and was masked only after arithmetic had been done with it.",
        "Select the valid elements first, as in predicted[known] - target[known].",
        ("outside",),
    ),
    Rule(
        "bad-data",
        ANY,
        lambda f: not f.written_unseen,
        "The tensor held {kind} before any traced op touched it.",
        "Drop or fill such values where the data is made, as with x.nan_to_num(0.0, 0.0, 0.0).",
        ("outside",),
    ),
    # The optimizer
    Rule(
        "optimizer-epsilon-is-zero",
        ANY,
        lambda f: f.update_divides_by_zero and f.eps == 0,
        "The update divides by the size of past gradients, which is 0 here, and eps is 0.",
        "Give the optimizer an eps above 0.",
    ),
    Rule(
        "optimizer-epsilon-in-float16",
        ANY,
        lambda f: f.update_divides_by_zero and f.half,
        "The update divides by 0: float16 rounds both the squared gradient and eps to 0.",
        "Keep the weights in float32 and use autocast, or pass eps=1e-4.",
    ),
    Rule(
        "centered-rmsprop",
        ANY,
        lambda f: f.nan and f.variance_cancelled,
        "The gradient hardly changes, so rounding made its variance negative under the root.",
        "Pass centered=False.",
    ),
    Rule(
        "update-too-large",
        ANY,
        lambda f: f.inf and f.finite and f.clues.actor == "step" and f.value("lr") > 0,
        "The update, at a learning rate of {lr}, overflows {dtype}, which ends at {highest}.",
        "Lower the learning rate, and check what the schedule sets it to.",
    ),
    Rule(
        "gradient-norm-overflows",
        f"{NORMS} mul",
        lambda f: _clipping_norm_overflowed(f) and f.half,
        "Each gradient is finite, but their norm overflows float16, which ends at 65504.",
        "Keep the weights, and so the gradients, in float32 and use autocast.",
    ),
    # Losses
    Rule(
        "mean-of-nothing",
        f"mean nanmean median {MEAN_LOSSES} {SPREADS}",
        lambda f: f.nan and f.is_empty,
        "The input is empty, and a mean of nothing is 0 / 0.",
        "Divide the sum by max(count, 1), or skip this term when nothing is selected.",
    ),
    Rule(
        "masked-class-in-the-loss",
        f"{CLASS_LOSSES} kl_div binary_cross_entropy_with_logits",
        lambda f: (
            f.operand("self").kinds == ("-Inf",)
            and f.infinite_operands == 1
            and (f.inf or f.has_a_label)
        ),
        "A class is masked with -Inf, but the loss has a term for it.",
        "Check the mask against the labels. Under smoothing or soft targets, mask with -1e4.",
        ("accident", "constant"),
    ),
    Rule(
        "every-label-ignored",
        CLASS_LOSSES,
        lambda f: f.nan and f.labels_all_ignored,
        "Every label is ignore_index, so the mean over the others is 0 / 0.",
        'Use reduction="sum", and divide by the number of real labels, clamped to at least 1.',
    ),
    Rule(
        "every-label-ignored",
        CLASS_LOSSES,
        lambda f: f.nan and f.finite and f.labels_weigh_nothing,
        "Each label here has a class weight of 0, so the weighted mean is 0 / 0.",
        'Use reduction="sum", and divide by the number of real labels, clamped to at least 1.',
    ),
    Rule(
        "negative-kl-target",
        "kl_div",
        lambda f: f.nan and f.finite and f.holds_negative("target") and f.value("log_target") != 1,
        "The target is negative, but kl_div takes it to be probabilities.",
        "If it holds log-probabilities, pass log_target=True.",
    ),
    Rule(
        "no-ctc-alignment",
        "ctc_loss",
        lambda f: f.kind == "+Inf" and f.finite and not f.is_huge,
        "A target has no alignment: it needs more frames than its input has.",
        "Pass zero_infinity=True, and check the input lengths after striding.",
    ),
    # Masks and infinities
    Rule(
        "fully-masked-softmax-row",
        f"{SOFTMAXES} {ATTENTIONS}",
        lambda f: f.nan and not f.given("+Inf") and (f.given("-Inf") or f.has_boolean_mask),
        "A whole row is masked, and the softmax of nothing but -Inf is 0 / 0.",
        "Leave each row one position, or mask with torch.finfo(dtype).min.",
    ),
    Rule(
        "mask-before-a-learned-scale",
        "MulBackward DivBackward",
        lambda f: f.nan and f.given() and f.clues.order == 1 and not f.operand("grad").kinds,
        "The other factor's gradient multiplies the mask's Inf by 0.",
        "Scale first, and mask afterwards.",
    ),
    Rule(
        "zero-times-inf",
        "mul",
        lambda f: f.nan and f.given() and not f.given("NaN"),
        "0 * Inf is NaN.",
        "Select rather than multiply: use masked_fill to write the Inf, or to take it out first.",
    ),
    Rule(
        "inf-minus-inf",
        "add sub kl_div mse_loss l1_loss smooth_l1_loss huber_loss",
        lambda f: f.nan and f.infinite_operands > 1 and not f.given("NaN"),
        "Both sides are infinite at the same place, and Inf - Inf is NaN.",
        "Mask with a large finite value, such as -1e4.",
    ),
    Rule(
        "inf-over-inf",
        "div",
        lambda f: f.nan and math.isinf(f.divisor) and math.isinf(f.x),
        "Inf / Inf is NaN.",
        "Use a large finite value in place of Inf.",
    ),
    Rule(
        "inf-reaches-an-op-that-cannot-take-it",
        SOFTMAXES,
        lambda f: f.nan and f.given("+Inf"),
        "{op} subtracts the largest input, and +Inf - +Inf is NaN.",
        "Mask with -Inf, not +Inf.",
    ),
    Rule(
        "inf-reaches-an-op-that-cannot-take-it",
        f"sin cos tan gelu silu mish {NORMALIZATIONS} {SPREADS} {PRODUCTS}",
        lambda f: f.nan and f.given() and not f.given("NaN"),
        "{op} was given an Inf that was written on purpose, and makes NaN of it.",
        "Fill those places with 0 here, and keep Inf for softmax and max.",
    ),
    Rule(
        "a-mask-reaches-the-loss",
        ANY,
        lambda f: f.clues.harm.victim == "loss",
        "This value was written on purpose, as a mask is, but nothing took it out before the loss.",
        "Reduce over the unmasked elements only.",
        ("constant",),
    ),
    # Domains
    Rule(
        "log-of-zero",
        LOGS,
        lambda f: f.kind == "-Inf",
        "The log of 0 is -Inf.",
        "After softmax or sigmoid, use log_softmax or logsigmoid. Otherwise clamp(min={floor}).",
    ),
    Rule(
        "log-of-zero",
        "log1p",
        lambda f: f.kind == "-Inf",
        "log1p(-1) is the log of 0, which is -Inf.",
        "Keep the input above -1: clamp(min=-1 + {margin}).",
    ),
    Rule(
        "log-of-zero",
        "xlogy",
        lambda f: f.inf and f.value("other") == 0,
        "xlogy takes the log of its second input, which is 0.",
        "Give that input a floor: clamp(min={floor}).",
    ),
    Rule(
        "log-of-a-negative",
        f"{LOGS} log1p xlogy entr",
        lambda f: f.nan if f.op != "entr" else f.x < 0,
        "A negative number has no log.",
        "Make the input positive, as with F.softplus.",
    ),
    Rule(
        "root-of-a-negative",
        "sqrt rsqrt",
        lambda f: f.nan,
        "The root of a negative number is NaN.",
        "Clamp the input first: clamp(min={floor}). Rounding can push a difference below 0.",
    ),
    Rule(
        "fractional-power-of-a-negative",
        "pow",
        lambda f: f.nan and f.is_real,
        "A negative number to a fractional power is NaN.",
        "Clamp the base first: clamp(min={floor}).",
    ),
    Rule(
        "outside-the-domain",
        "acos asin",
        lambda f: f.nan,
        "{op} is defined only from -1 to 1.",
        "Clamp to just inside: clamp(-1 + {margin}, 1 - {margin}).",
    ),
    Rule(
        "outside-the-domain",
        "atanh erfinv",
        lambda f: True,
        "{op} is finite only strictly between -1 and 1.",
        "Clamp to just inside: clamp(-1 + {margin}, 1 - {margin}).",
    ),
    Rule(
        "outside-the-domain",
        "acosh",
        lambda f: f.nan,
        "acosh is defined only from 1 up.",
        "Clamp to just inside: clamp(min=1 + {margin}).",
    ),
    Rule(
        "outside-the-domain",
        "logit ndtri",
        lambda f: True,
        "{op} is finite only strictly between 0 and 1.",
        "Clamp to just inside: clamp({margin}, 1 - {margin}).",
    ),
    Rule(
        "pole-of-the-gamma-function",
        "lgamma gammaln digamma psi polygamma",
        lambda f: f.x <= 0 and f.x.is_integer(),
        "{op} has a pole at 0 and at each negative whole number.",
        "Keep the input positive: clamp(min=1e-4).",
    ),
    Rule(
        "determinant-not-positive",
        "logdet",
        lambda f: f.nan and f.finite,
        "The determinant is negative, so its log is NaN.",
        "Use torch.linalg.slogdet, which gives the log of its magnitude.",
    ),
    Rule(
        "determinant-not-positive",
        "logdet slogdet",
        lambda f: f.kind == "-Inf" and f.finite,
        "The matrix is singular, so the log of its determinant is -Inf.",
        "Add a small multiple of the identity.",
    ),
    Rule(
        "singular-matrix",
        "inv inverse inv_ex solve solve_ex solve_triangular triangular_solve cholesky_solve "
        "cholesky_inverse lu_solve LinalgQrBackward",
        lambda f: f.finite and not f.is_huge,
        "The matrix is singular, or so nearly that its inverse overflows {dtype}.",
        "Add a small multiple of the identity.",
    ),
    # Division
    Rule(
        "epsilon-lost-in-float16",
        "div cosine_similarity",
        lambda f: f.nan and f.half and f.finite and (f.op != "div" or f.called_by("normalize")),
        "A zero vector is divided by its norm, and float16 rounds the eps that should help to 0.",
        "Pass eps=1e-4.",
    ),
    Rule(
        "zero-over-zero",
        "div addcdiv",
        lambda f: f.nan and f.finite,
        "0 / 0 is NaN.{lost_epsilon}",
        "Keep the divisor from 0 before dividing: clamp(min={floor}).",
    ),
    Rule(
        "zero-over-zero",
        f"cosine_similarity {NORMALIZATIONS}",
        lambda f: f.nan and f.finite and f.value("eps") == 0 and not f.is_huge,
        "With eps=0, {op} divides 0 by 0 for an input that has no spread or no length.",
        "Pass an eps above 0.",
    ),
    Rule(
        "zero-over-zero",
        "weight_norm weight_norm_interface",
        lambda f: f.nan and f.finite and not f.is_huge,
        "Weight norm divides by the norm of a weight that is all zeros.",
        "Start the weight at small random values, not at 0.",
    ),
    Rule(
        "zero-over-zero",
        "corrcoef",
        lambda f: f.nan and f.finite and not f.is_huge,
        "A row does not vary, so its correlation is 0 / 0.",
        "Leave out the rows that are constant.",
    ),
    Rule(
        "division-by-zero",
        "div addcdiv reciprocal floor_divide remainder fmod",
        lambda f: f.divisor == 0,
        "The divisor is 0.{lost_epsilon}",
        "Keep the divisor from 0: clamp(min={floor}).",
    ),
    Rule(
        "division-by-zero",
        "rsqrt pow",
        lambda f: f.inf and (f.op == "rsqrt" or f.x == 0),
        "A negative power of 0 is a division by 0.{lost_epsilon}",
        "Keep the input from 0: clamp(min={floor}).",
    ),
    Rule(
        "division-by-zero",
        "div reciprocal",
        lambda f: f.inf and f.finite and math.isnan(f.divisor),
        "The divisor is 0, or so small that the quotient overflows {dtype}.",
        "Keep the divisor from 0: clamp(min={floor}).",
    ),
    Rule(
        "variance-of-one-element",
        SPREADS,
        lambda f: f.nan and f.finite and f.reduced == 1,
        "There is one element, and {op} divides by n - 1.",
        "Pass correction=0, or skip a batch of one.",
    ),
    Rule(
        "negative-running-variance",
        "batch_norm batch_norm_legit_no_training instance_norm",
        lambda f: f.nan and f.finite and f.holds_negative("running_var"),
        "running_var is negative, and its root is NaN.",
        "Clamp it to 0 where the checkpoint is merged or converted: running_var.clamp_(min=0).",
    ),
    # Overflow
    Rule(
        "exp-overflow",
        "exp expm1",
        lambda f: f.inf,
        "exp overflows {dtype} above {exp_limit}.",
        "Use softmax, logsumexp, sigmoid or softplus, which never form it, or clamp its input.",
    ),
    Rule(
        "exp-overflow",
        "exp2 sinh cosh",
        lambda f: f.inf,
        "{op} grows exponentially, and overflows {dtype}, which ends at {highest}.",
        "Clamp its input.",
    ),
    Rule(
        "exp-overflow",
        "poisson_nll_loss",
        lambda f: f.finite and max(f.operand("input").values, default=0) > math.log(f.highest),
        "The input is taken as a log rate, and exp overflows {dtype} above {exp_limit}.",
        "If it is the rate itself, pass log_input=False.",
    ),
    Rule(
        "cast-overflow",
        "to to_copy type_as copy",
        lambda f: f.inf and f.is_narrowing,
        "The value does not fit {dtype}, which ends at {highest}.",
        "Clamp it to that range before the cast.",
    ),
    Rule(
        "summed-gradients-overflow",
        ANY,
        lambda f: f.inf and f.finite and f.is_gradient_sum,
        "Each gradient is finite, but their sum overflows {dtype}, which ends at {highest}.",
        "Divide the loss by the number of micro-batches, or keep the weights in {wider}.",
    ),
    Rule(
        "masks-added-together",
        "add sub",
        lambda f: f.kind == "-Inf" and f.finite and f.adds_lowest,
        "A mask holds the lowest value of {dtype}, and adding to that overflows.",
        "Join the masks as booleans, and write the value once with masked_fill.",
    ),
    Rule(
        "overflow",
        ANY,
        lambda f: f.half and _overflowed(f),
        "{op} overflows float16, which ends at 65504.",
        "Use bfloat16, or do this step in float32 with autocast off.",
    ),
    Rule(
        "overflow",
        ANY,
        _overflowed,
        "{op} overflows {dtype}, which ends at {highest}.",
        "See what made its inputs so large. If training is diverging, lower the learning rate.",
    ),
    # Backward
    Rule(
        "square-root-at-zero",
        "SqrtBackward PowBackward",
        lambda f: f.value("result") == 0 if f.op == "SqrtBackward" else f.is_root_of_zero,
        "The square root has an infinite slope at 0.",
        "Add {floor} under the root. For a length, use torch.linalg.vector_norm.",
    ),
    Rule(
        "square-root-at-zero",
        "SqrtBackward",
        lambda f: f.finite and math.isnan(f.value("result")),
        "The slope of the square root is infinite at 0, and huge just above it.",
        "Add {floor} under the root. For a length, use torch.linalg.vector_norm.",
    ),
    Rule(
        "norm-at-zero",
        "DivBackward",
        lambda f: f.clues.order > 1 and f.value("other") == 0,
        "A first derivative divides by 0 here, as that of a norm does at the zero vector.",
        "For a norm, write (x.square().sum(-1) + {floor}).sqrt().",
    ),
    Rule(
        "power-at-zero",
        "PowBackward",
        lambda f: f.x == 0 and 0 < f.value("exponent") < 1,
        "A power between 0 and 1 has an infinite slope at 0.",
        "Clamp the base first: clamp(min={floor}).",
    ),
    Rule(
        "gradient-of-an-exponent",
        "PowBackward",
        lambda f: (
            f.nan
            and f.finite
            and f.operand("exponent").shape == f.clues.shape
            and f.holds_negative("self")
        ),
        "The exponent's gradient holds the log of the base, which is negative.",
        "Clamp the base first: clamp(min={floor}).",
    ),
    Rule(
        "the-where-trap",
        LOGS_BACKWARD,
        lambda f: f.nan and f.finite,  # the gradient is a quotient, so this was 0 / 0
        _WHERE_TRAP,
        _WHERE_TRAP_FIX,
    ),
    Rule(
        "slope-of-log-at-zero",
        f"XlogyBackward SpecialEntrBackward {LOGS_BACKWARD}",
        lambda f: (f.value("other") if f.op == "XlogyBackward" else f.x) == 0,
        "The input is exactly 0, where the slope of its log is infinite.",
        "Work with log_softmax (for kl_div, with log_target=True), or clamp(min={floor}).",
    ),
    Rule(
        "infinite-slope-at-the-edge",
        "AcosBackward AsinBackward AcoshBackward",
        lambda f: abs(f.x) == 1,
        "{op} has an infinite slope at the edge of its domain.",
        "Clamp to {margin} inside the edge, rather than to the edge itself.",
    ),
    Rule(
        "derivative-at-the-origin",
        f"Atan2Backward HypotBackward {NORMS_BACKWARD}",
        lambda f: f.finite and f.length == 0,
        "The derivative divides by the input's length, which is 0.",
        "Move the input off the origin, by adding {floor}.",
    ),
    Rule(
        "derivative-at-the-origin",
        f"Atan2Backward AngleBackward {NORMS_BACKWARD}",
        lambda f: f.finite and f.power_of_length_underflows,
        "The derivative divides by a power of the input's length, which underflows {dtype}.",
        "Do this op in {wider}.",
    ),
    Rule(
        "logsumexp-of-nothing",
        "LogsumexpBackward LogaddexpBackward Logaddexp2Backward LogcumsumexpBackward",
        lambda f: f.nan and f.given("-Inf") and not f.given("+Inf"),
        "All the terms are -Inf, and the derivative is exp(-Inf - -Inf).",
        "Mark what is impossible with a large finite value, such as -1e4.",
    ),
    Rule(
        "repeated-singular-values",
        "LinalgSvdBackward LinalgEighBackward LinalgEigBackward",
        lambda f: f.has_tie,
        "Two singular values or eigenvalues are equal, and the derivative divides by their gap.",
        _UNTIE,
    ),
    Rule(
        "repeated-singular-values",
        "LinalgSvdBackward LinalgEighBackward LinalgEigBackward",
        lambda f: f.finite and not f.is_huge,
        "The derivative divides by the spectrum's values or their gaps, and one is 0 or nearly so.",
        _UNTIE,
    ),
    Rule(
        "the-where-trap",
        ANY,
        lambda f: f.nan and f.clues.actor == "node" and f.clues.pointwise and f.value("grad") == 0,
        _WHERE_TRAP,
        _WHERE_TRAP_FIX,
    ),
    Rule(
        "gradient-overflow",
        ANY,
        lambda f: f.half and _gradient_overflowed(f),
        "The gradient overflows float16, which ends at 65504.",
        "Keep the weights in float32 under autocast, and let GradScaler choose the scale.",
    ),
    Rule(
        "gradient-overflow",
        ANY,
        _gradient_overflowed,
        "The gradient has grown past {highest}, where {dtype} ends.",
        "Bound the factors or tiny divisors that it passed through. Clipping comes too late.",
    ),
)
