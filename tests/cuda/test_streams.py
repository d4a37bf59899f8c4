"""Side streams and graph capture. Work is held up, so a scan on the wrong stream runs early."""

import math
import subprocess
import sys

import pytest
import torch

import anomaly

pytestmark = pytest.mark.cuda


def hold_up_current_stream():
    torch.cuda._sleep(200_000_000)  # clock cycles


@pytest.fixture
def side(native):
    native.tally([torch.ones(1, device="cuda")])
    with anomaly.detect_anomaly():  # The first use waits for the device, which would hide a race.
        torch.ones(1, device="cuda", requires_grad=True).exp().sum().backward()
    torch.cuda.synchronize()
    return torch.cuda.Stream()


def test_a_scan_follows_the_current_stream(native, side):
    with torch.cuda.stream(side):
        tensor = torch.zeros(1, device="cuda")
        hold_up_current_stream()
        assert native.tally([tensor.fill_(math.inf)]) == [(0, 1, 0, 0.0)]


def test_an_origin_on_a_side_stream_is_found(side):
    with pytest.raises(anomaly.AnomalyError) as caught, anomaly.detect_anomaly():
        with torch.cuda.stream(side):
            x = torch.full([64], 100.0, device="cuda", requires_grad=True)
            hold_up_current_stream()
            y = x.exp()
        torch.cuda.current_stream().wait_stream(side)
        y.sum().backward()
    assert (caught.value.report.origin.phase, caught.value.report.origin.op) == (
        "forward",
        "aten::exp",
    )


def test_a_gradient_is_not_scanned_before_its_stream_has_written_it(side):
    with torch.cuda.stream(side):
        x = torch.ones(1000, device="cuda", requires_grad=True)
        stale = [torch.full_like(x, math.nan) for _ in range(16)]
        del stale  # The allocator hands this memory out again.
        with anomaly.detect_anomaly():
            y = x * 2
            y.register_hook(lambda _: hold_up_current_stream())
            y.square().sum().backward()
        assert x.grad.eq(8).all()


def test_a_traced_step_can_be_captured_and_replayed(side):
    x = torch.ones(100, device="cuda", requires_grad=True)
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with anomaly.detect_anomaly():
        with torch.cuda.stream(side):
            x.square().sum().backward()
        x.grad = None
        with torch.cuda.graph(graph, stream=side):
            x.square().sum().backward()
        x.detach().fill_(3)
        graph.replay()
        assert x.grad.eq(6).all()

        with pytest.raises(anomaly.AnomalyError):
            (x - 3).sqrt().sum().backward()


FIRST_USE_IN_A_CAPTURE = """
import torch, anomaly
x = torch.ones(8, device="cuda")
x.exp()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph), anomaly.detect_anomaly():
    y = x.exp()
x.zero_()
graph.replay()
print(y.sum().item())
"""


def test_the_first_use_may_come_inside_a_capture():
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", FIRST_USE_IN_A_CAPTURE]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == "8.0\n", result.stderr
    assert "cannot use its CUDA kernel" not in result.stderr
