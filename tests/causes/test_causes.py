"""docs/causes.md is the test: each of its diffs must fail with its cause before, and pass after."""

import re
from functools import cache, partial
from pathlib import Path

import pytest
import torch

import anomaly
from anomaly._causes.table import RULES
from causes.answers import VALUES_ARE_GONE, fair_answers
from causes.variants import VARIANTS

PAGE = (Path(__file__).parents[2] / "docs" / "causes.md").read_text("utf-8")
(IMPORTS,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)
SECTIONS = {
    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-"): body
    for title, body in re.findall(r"^### ([^\n]+)\n(.*?)(?=^##|\Z)", PAGE, re.S | re.M)
}


def side(diff, sign):
    return "\n".join(line[1:] for line in diff.splitlines() if line[0] in (" ", sign))


DOCUMENTED = [
    (cause, side(diff, "-"), side(diff, "+"))
    for cause, body in SECTIONS.items()
    for diff in re.findall(r"```diff\n(.*?)```", body, re.S)
]
EXAMPLES = DOCUMENTED + [
    (cause, *(f"({loss}).sum().backward()" for loss in losses)) for cause, *losses in VARIANTS
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def weight_normed(spread):
    layer = torch.nn.Linear(2, 2)
    torch.nn.init.normal_(layer.weight, std=spread)
    return torch.nn.utils.parametrizations.weight_norm(layer)(torch.ones(2))


def run(source):
    torch.manual_seed(0)
    names = {"x": leaf, "h": partial(leaf, dtype=torch.float16), "t": torch.tensor}
    names["weight_normed"] = weight_normed
    with anomaly.detect_anomaly():
        exec(IMPORTS + source, names)
    return names.values()


@cache
def report_of(source):
    with pytest.raises(RuntimeError) as caught:
        run(source)
    if (report := anomaly.explain(caught.value)) is None:
        raise caught.value
    return report


@pytest.mark.parametrize(("cause", "broken", "cured"), EXAMPLES, ids=[each[0] for each in EXAMPLES])
def test_an_example_fails_with_its_cause_until_it_is_fixed(cause, broken, cured):
    report = report_of(broken)
    assert (report.cause and report.cause.id) in fair_answers(cause), str(report)
    made = run(cured)
    tensors = [each for each in made if isinstance(each, torch.Tensor) and each.is_leaf]
    tensors += [p for each in made if isinstance(each, torch.nn.Module) for p in each.parameters()]
    assert all(each.grad is None or each.grad.isfinite().all() for each in tensors)


def test_the_page_and_the_table_have_the_same_causes():
    assert {rule.id for rule in RULES} == set(SECTIONS) == {each[0] for each in DOCUMENTED}
    assert set(re.findall(r"\]\(#(.+?)\)", PAGE)) <= set(SECTIONS)


@pytest.mark.skipif(VALUES_ARE_GONE, reason="many causes need the values")
def test_every_fix_in_the_table_has_an_example():
    causes = [report_of(broken).cause for _, broken, _ in EXAMPLES]
    for rule in RULES:
        pattern = ".+".join(map(re.escape, re.split(r"{\w+}", rule.fix)))
        assert any(each.id == rule.id and re.match(pattern, each.fix) for each in causes), rule


@pytest.mark.parametrize(
    ("loss", "false_lead"),
    [
        ("h(6e4) / h(0.5)", "The divisor is 0."),
        ("h(0, 300) ** 2", "division by 0"),
        ("x(3e38, -3e38, 3e38).std()", "one element"),
        ("x(3e38).lgamma()", "pole"),
        ("F.cross_entropy(x(3e38, -3e38)[None], t([1]))", "masked"),
        ("F.layer_norm(x(1e30, -1e30, 3e30), [3])", "on purpose"),
        ("h(-6e4) + h(-6e4)", "mask"),
        ("h(1e-6).log()", "exactly 0"),
    ],
)
def test_no_cause_is_stated_that_the_values_do_not_bear_out(loss, false_lead):
    cause = report_of(f"({loss}).sum().backward()").cause
    assert cause is None or false_lead not in cause.text


def test_a_forward_value_that_where_dropped_is_said_to_reach_backward():
    dropped = report_of("torch.where(t([False, True]), x(-1, 1).sqrt(), 0).sum().backward()")
    assert "backward still goes through it" in dropped.cause.fix
    assert "backward" not in report_of("x(-1, 1).sqrt().sum().backward()").cause.fix


@pytest.mark.parametrize("optimizer", ["Adam", "RAdam", "RMSprop", "Adagrad", "Adamax"])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("step", ["step(closure)", "step(closure())"])
def test_a_lost_epsilon_is_found_however_the_step_is_run(optimizer, foreach, step):
    report = report_of(
        f"w = h(1, 1); optimizer = torch.optim.{optimizer}([w], foreach={foreach})\n"
        "closure = lambda: w[0].backward()\n"
        f"for _ in range(8): optimizer.{step}"
    )
    assert (report.cause and report.cause.id) in fair_answers("optimizer-epsilon-in-float16")


def test_limits_and_margins_are_those_of_the_dtype():
    assert report_of("h(12).exp().backward()").cause.text == "exp overflows float16 above 11.09."
    assert "1e-3" in report_of("h(2).acos().backward()").cause.fix
