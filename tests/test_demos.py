"""The two examples of detect_anomaly."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

pytestmark = pytest.mark.slow


def output_of(example, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


def test_the_demo_says_what_the_readme_quotes(capsys, monkeypatch):
    output, readme = output_of("demo.py", capsys, monkeypatch), (ROOT / "README.md").read_text()
    # The step and the numbers depend on the processor's rounding.
    for line in (
        "weights = scores.masked_fill(future, -torch.inf).exp()",
        "examples/demo.py:18 in Attention.forward",
        "Cause: exp overflows float16 above 11.09.",
    ):
        assert line in output
        assert line in readme


def test_flan_t5_overflows_in_a_feed_forward_projection(capsys, monkeypatch):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("google/flan-t5-small")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    output = output_of("flan_t5.py", capsys, monkeypatch)
    assert "(encoder.block.6.layer.1.DenseReluDense.wo)" in output
