import sys

import pytest
from safetensors.numpy import load_file

from support import ROOT, assert_same_bits, run, tensorboard_events


def run_example(name, *arguments):
    return run([sys.executable, ROOT / "examples" / name, *arguments]).stdout


@pytest.mark.slow
def test_the_script_for_each_framework_learns(kit):
    output = run_example({"torch": "train_torch.py", "mxnet": "train_gluon.py"}[kit.name])
    assert float(output.split()[-1]) > 0.95


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_the_gan_draws_and_resumes_to_the_bit():
    run_example("gan.py", "--iters", 40, "--work-dir", "whole")
    run_example("gan.py", "--iters", 33, "--work-dir", "parts")
    run_example("gan.py", "--iters", 40, "--work-dir", "parts")
    whole, parts = (load_file(f"{n}/checkpoints/iter_39.safetensors") for n in ("whole", "parts"))
    assert any(key.startswith("hooks/SavedOptimizer/") for key in whole)
    assert_same_bits(parts, whole)
    assert tensorboard_events("whole/tb_logs").Images("samples")[0].width == 8 * 9 - 1
