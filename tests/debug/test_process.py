"""Synchronous mode and the memory report."""

import sys
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from support import run

FAILING_KERNEL = """
import os, mxnet as mx
try:
    mx.nd.random.normal(scale=-1, shape=3)
    print("deferred")
except mx.MXNetError:
    print("at once", os.environ["CUDA_LAUNCH_BLOCKING"])
os._exit(0)
"""


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize(("options", "expected"), [([], "deferred"), (["--sync"], "at once 1")])
def test_sync_makes_a_kernels_error_surface_in_its_call(options, expected):
    Path("old.py").write_text(FAILING_KERNEL)
    result = run([sys.executable, "-u", "-m", "neutral_train", "run", *options, "old.py"])
    assert result.stdout.strip() == expected


@pytest.mark.needs("mxnet")
def test_too_late_is_said():
    code = (
        "import neutral_train as nt, neutral_train_mxnet, mxnet; print(nt.debug.synchronous_mode())"
    )
    result = run([sys.executable, "-c", code])
    assert result.stdout == "False\n" and "too late for synchronous mode: MXNet" in result.stderr


def test_the_memory_report_tells_arrays_from_the_process(kit):
    def allocated():
        report = nt.debug.memory_report()
        return report, sum(each.allocated for each in report.devices if each.backend == kit.name)

    _, before = allocated()
    held = [kit.array(np.ones(10**6, "float32")), np.ones(10**6)]
    report, after = allocated()
    assert after - before == held[1].nbytes / 2
    assert after < report.process <= report.peak_process and "The process holds" in str(report)
