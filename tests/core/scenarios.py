"""Runs a program twice: with a planted fault, and without one."""

import pytest
import torch

import anomaly
from anomaly._report.data import user_frame


def report_of(program, *args, **options):
    with pytest.raises(anomaly.AnomalyError) as caught, anomaly.detect_anomaly(**options):
        program(*args)
    return caught.value.report


def line_named(report):
    return user_frame(report.origin.frames).source


def bits(tensors):
    dense = (t.detach() if t.layout == torch.strided else t.to_dense() for t in tensors)
    return [
        t.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).tolist()
        for t in dense
    ]


def scenario(phase, op=None, victim=None, module=..., **options):
    """Makes a test of `program(fault)`, which returns tensors and marks a line with `# origin`."""

    def make_test(program):
        def seeded(fault):
            torch.manual_seed(0)
            return program(fault)

        @pytest.mark.parametrize("fault", [True, False], ids=["fault", "healthy"])
        def test(fault):
            if not fault:
                expected = bits(seeded(False))
                with anomaly.detect_anomaly(**{"raise_on": "harm", **options}):
                    assert bits(seeded(False)) == expected
                return
            report = report_of(seeded, True, **options)
            assert line_named(report).endswith("# origin"), str(report)
            assert report.origin.phase == phase, str(report)
            assert op in (None, report.origin.op), str(report)
            assert victim in (None, report.harm.victim), str(report)
            assert module in (..., report.origin.module), str(report)

        return test

    return make_test


def positive(*shape, zero=False):
    """A leaf with values from 0.5 to 1.5, of which the first is 0 if `zero`."""
    values = torch.rand(*shape) + 0.5
    if zero:
        values.view(-1)[0] = 0
    return values.requires_grad_()


def gradients(module):
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
