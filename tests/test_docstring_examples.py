"""The examples that need PyTorch are plain code, so that the doctests run without it."""

import inspect
import textwrap

import numpy as np
import pytest

import neutral_train as nt

PUBLIC = [
    getattr(module, name)
    for module in (nt, nt.debug, nt.parity, nt.testing, nt.weights)
    for name in module.__all__
    if callable(getattr(module, name))
] + [nt.Trainer.train_one_iter]
EXAMPLES = {each.__name__: (inspect.getdoc(each) or "").partition("Example:")[2] for each in PUBLIC}


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", [n for n, code in EXAMPLES.items() if code and ">>>" not in code])
def test_the_example_runs(name):
    import torch

    nt.set_random_seed(0)
    exec(textwrap.dedent(EXAMPLES[name]), {"nt": nt, "np": np, "torch": torch, "nn": torch.nn})
