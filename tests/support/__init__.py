"""Helpers that the tests share."""

import importlib
import json
import os
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np

import neutral_train as nt

ROOT = Path(__file__).parents[2]


def kit_for(name):
    return importlib.import_module(f"support.{name}_kit").Kit()


def hook(priority=5, **stages):
    """A hook from functions that take the Trainer, such as hook(after_iter=lambda t: ...)."""
    methods = {
        stage: lambda self, *args, function=function: function(self.trainer, *args)
        for stage, function in stages.items()
    }
    return type("FunctionHook", (nt.HookBase,), {"priority": priority, **methods})()


def stop_after(iteration):
    return hook(after_iter=lambda t: t.request_stop() if t.cur_iter == iteration else None)


def rates_used(trainer):
    rates = []
    trainer.register_hook(hook(after_iter=lambda t: rates.append(t.metric_storage["lr"].latest)))
    return rates


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def assert_close(actual, expected, tolerance):
    """Largest difference over largest value, for each array."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        error = np.abs(actual[name] - values).max() / max(np.abs(values).max(), 1e-30)
        assert error <= tolerance, f"{name} is off by {error:.2g}"


def differ(first, second):
    return any(not np.array_equal(first[name], second[name]) for name in first)


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def environment(**changes):
    """For a child process that can import `support`. None removes a variable."""
    merged = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **changes}
    return {name: value for name, value in merged.items() if value is not None}


def run(command, status=0, **changes):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment(**changes)
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def run_python(code, *arguments, **changes):
    return run(python_command(code, *arguments), **changes).stdout


def jsonl_points(work_dir="work_dir"):
    points = defaultdict(list)
    for line in Path(work_dir, "metrics.jsonl").read_text().splitlines():
        record = json.loads(line)
        for name in record.keys() - {"iter", "epoch", "format_version"}:
            points[name].append((record["iter"], record[name]))
    return dict(points)


def tensorboard_events(folder="work_dir/tb_logs"):
    """Read with TensorBoard's own reader, with no sampling and no purging."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    everything = {"scalars": 0, "images": 0}
    return EventAccumulator(str(folder), everything, purge_orphaned_data=False).Reload()


def tensorboard_points(folder="work_dir/tb_logs"):
    events = tensorboard_events(folder)
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def checkpoint_names(work_dir="work_dir"):
    return sorted(path.name for path in Path(work_dir, "checkpoints").iterdir())


def forget_the_seed():
    """As in a new process: what `set_random_seed` was told is part of an experiment."""
    from neutral_train.utils import seeds

    seeds.was_set, seeds.chosen = False, {}
