import pytest

import anomaly
from anomaly._tracing import policy


@pytest.fixture(autouse=True)
def _mode_is_left_off_and_never_fails(monkeypatch):
    failures = []
    monkeypatch.setattr(policy, "warn_of_trouble", failures.append)
    yield
    left_on = anomaly.is_anomaly_enabled()
    anomaly.set_detect_anomaly(False)
    assert not left_on
    assert not failures
