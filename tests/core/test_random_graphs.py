"""Random programs with one planted fault, against a plain reference that checks after every op."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anomaly
from anomaly._report.data import user_frame

# These keep finite values finite and their slopes bounded, and some stop a non-finite value.
STATEMENTS = [
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b}.tanh()",
    "{a}.sin()",
    "{a}.T",
    "{a}.clone().mul_(0.5)",
    "{a} @ {b}.tanh() / size",
    "torch.cat([{a}[:1], {b}[1:]])",
    "torch.where(upper, {a}, {b})",
    "{a}.detach().nan_to_num(0, 0, 0)",
    "{a}.flip(0).contiguous()",
    "{a}.masked_fill(upper, -torch.inf).softmax(-1)",
]
FAULTS = [
    "({a} * hole).abs().log()",
    "({a} - {a}.detach() + hole - 0.5).sqrt()",
    "{a} / hole",
    "({a} + 200 * (1 - hole)).exp()",
]


@st.composite
def programs(draw):
    length = draw(st.integers(1, 12))
    faulty = draw(st.integers(0, length - 1))
    lines = []
    for number in range(length):
        template = draw(st.sampled_from(FAULTS if number == faulty else STATEMENTS))
        a, b = (f"v{draw(st.integers(max(0, number - 2), number))}" for _ in range(2))
        lines.append(f"v{number + 1} = {template.format(a=a, b=b)}")
    return [*lines, f"loss = v{length}.sum()"]


def variables(size):
    torch.manual_seed(0)
    hole = torch.ones(size, size)
    hole[1, 0] = 0
    upper = torch.ones(size, size, dtype=torch.bool).triu(1)
    v0 = (torch.rand(size, size) + 0.5).requires_grad_()
    return {"torch": torch, "size": size, "hole": hole, "upper": upper, "v0": v0}


def reference(lines, size):
    """The first line with a non-finite result, and whether the loss or the gradient is harmed."""
    scope, first = variables(size), None
    for number, line in enumerate(lines, 1):
        exec(line, scope)
        if first is None and not scope[line.split()[0]].isfinite().all():
            first = number
    (scope["loss"] + scope["v0"].sum()).backward()
    return first, not (scope["loss"].isfinite() and scope["v0"].grad.isfinite().all())


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(programs(), st.sampled_from([3, 80]))
def test_the_origin_is_the_references(lines, size):
    first, harmed = reference(lines, size)
    scope, named = variables(size), None
    try:
        with anomaly.detect_anomaly(raise_on="harm"):
            exec(compile("\n".join(lines), "<program>", "exec"), scope)
            (scope["loss"] + scope["v0"].sum()).backward()
    except anomaly.AnomalyError as error:
        frame = user_frame(error.report.origin.frames)
        named = frame.file, frame.line
    assert named == (("<program>", first) if harmed else None)
