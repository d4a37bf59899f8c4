"""Forms of the causes that the page has no room for: an id, a loss that fails, and its cure.

`x(...)` is a float32 leaf, `h(...)` a float16 one, and `t` is torch.tensor.
"""

MASKED = "x(1, 2).masked_fill(t([True, False]), {})"
ROW_OF_ONES = "x(1, 1, 1, 2).view(2, 2)"
WEIGHTED = "F.cross_entropy(x(1, 2)[None], t([0]), t([0.0, 1.0]){})"
TALL = "torch.linalg.svd(x(1, 0, 0, 0, 0, 0).view(3, 2){}, full_matrices=False)[0]"

# fmt: off
VARIANTS = [
    ("log-of-zero", "(1 - x(30).sigmoid()).log()", "F.logsigmoid(-x(30))"),
    ("log-of-zero", "h(1e-8).log()", "h(1e-8).clamp(min=1e-4).log()"),
    ("log-of-zero", "x(-1).log1p()", "x(-1).clamp(min=-1 + 1e-6).log1p()"),
    ("log-of-zero", "x(1).xlogy(x(0))", "x(1).xlogy(x(0).clamp(min=1e-6))"),
    ("log-of-a-negative", "torch.special.entr(x(-1))", "torch.special.entr(F.softplus(x(-1)))"),
    ("outside-the-domain", "h(1).atanh()", "h(1).clamp(-1 + 1e-3, 1 - 1e-3).atanh()"),
    ("outside-the-domain", "x(2).bfloat16().asin()", "x(2).bfloat16().clamp(max=1 - 1e-2).asin()"),
    ("outside-the-domain", "x(0.9).acosh()", "x(0.9).clamp(min=1 + 1e-6).acosh()"),
    ("outside-the-domain", "x(0, 1).logit()", "x(0, 1).clamp(1e-6, 1 - 1e-6).logit()"),
    ("zero-over-zero", "F.rms_norm(x(0, 0), [2], eps=0)", "F.rms_norm(x(0, 0), [2], eps=1e-6)"),
    ("zero-over-zero", "weight_normed(0)", "weight_normed(1e-3)"),
    ("zero-over-zero", f"{ROW_OF_ONES}.corrcoef()", f"{ROW_OF_ONES}[1:].corrcoef()"),
    ("division-by-zero", "1 / x(0)", "1 / x(0).clamp(min=1e-6)"),
    ("division-by-zero", "x(1) % t(0.0)", "x(1) % t(0.0).clamp(min=1e-6)"),
    ("singular-matrix", "torch.linalg.qr(x(0, 0, 0, 0).view(2, 2))[0]",
     "torch.linalg.qr(x(0, 0, 0, 0).view(2, 2) + 1e-4 * torch.eye(2))[0]"),
    ("exp-overflow", "x(100).cosh()", "x(100).clamp(max=10).cosh()"),
    ("exp-overflow", "(1 + x(100).exp()).log()", "F.softplus(x(100))"),
    ("exp-overflow", "F.poisson_nll_loss(x(100), t(1.0))",
     "F.poisson_nll_loss(x(100), t(1.0), log_input=False)"),
    ("overflow", "h(300, -300).var()", "h(300, -300).float().var()"),
    ("every-label-ignored", WEIGHTED.format(""), WEIGHTED.format(", reduction='sum'")),
    ("masked-class-in-the-loss", f"F.kl_div({MASKED.format('-torch.inf')}, t([0.0, 1.0]))",
     f"F.kl_div({MASKED.format('-1e4')}, t([0.0, 1.0]))"),
    ("inf-reaches-an-op-that-cannot-take-it", f"{MASKED.format('torch.inf')}.softmax(0)",
     f"{MASKED.format('-torch.inf')}.softmax(0)"),
    ("the-where-trap", "x(1, 0).atanh()[1]",
     "torch.where(t([False, True]), x(1, 0), 0).atanh()[1]"),
    ("the-where-trap", "(x(0, 1) ** -2)[1]",
     "(torch.where(t([False, True]), x(0, 1), 1) ** -2)[1]"),
    ("derivative-at-the-origin", "h(1e-4, 1e-4).norm(3)", "h(1e-4, 1e-4).float().norm(3)"),
    ("derivative-at-the-origin", "x(1e-30).cfloat().angle()", "x(1e-30).cdouble().angle()"),
    ("repeated-singular-values", TALL.format(""),
     TALL.format(" + torch.eye(3, 2) * t([1e-4, 2e-4])")),
    ("gradient-overflow", "x(1e-30).rsqrt()", "x(1e-30).clamp(min=1e-6).rsqrt()"),
]
# fmt: on
