import json
from pathlib import Path

import pytest

from anomaly import Report, _native
from guard.networks import OVERFLOW, logged, source_of
from integrations.sealed_ray import run_sealed

pytestmark = pytest.mark.slow


def test_reports_and_the_error_reach_the_driver(tmp_path):
    _native.load()
    run_sealed(Path(__file__).with_name("ray_job.py"), tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    driver = result["driver"]
    assert result["all"] == [[driver, 1, 101, "SqrtBackward0"], [driver, 1, 100, "aten::exp"]]
    assert (len(result["rank 0"]), len(result["rank 1"])) == (0, 2)
    raised = Report.from_dict(result["raised"])
    assert (raised.rank, source_of(raised)) == (1, OVERFLOW)
    assert OVERFLOW in result["text"]
    assert [report.action for report in logged(tmp_path)] == ["skip", "raise"]
    assert logged(tmp_path)[1].to_dict() == result["raised"]
