"""Logs under deleted folders, full disks, closed consoles and awkward names."""

import json
import logging
import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from neutral_train.trainer import MetricStorage
from support import (
    assert_same_bits,
    checkpoint_names,
    environment,
    hook,
    jsonl_points,
    python_command,
    tensorboard_events,
    tensorboard_points,
)
from support.warm import Job, run_warm

LOG = Path("work_dir/log_rank0.txt")


def at(iteration, action):
    return hook(before_iter=lambda t: t.cur_iter == iteration and action())


def steps(points):
    return [step for step, _ in points]


def empty_the_folder():
    for path in Path("work_dir").glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    "remove",
    [lambda: shutil.rmtree("work_dir"), lambda: os.rename("work_dir", "old"), empty_the_folder],
    ids=["deleted", "moved", "emptied"],
)
def test_what_follows_the_loss_of_the_folder_is_written(trainer_for, warnings_logged, remove):
    trainer = trainer_for(log_period=1)
    trainer.register_hook(at(4, remove))
    trainer.train()
    [warning] = warnings_logged()
    assert "work_dir" in warning and warning in LOG.read_text()
    assert LOG.read_text().count("Epoch: [") == 2
    assert steps(jsonl_points()["lr"]) == steps(tensorboard_points()["lr"]) == [4, 5]
    assert checkpoint_names() == ["epoch_1.safetensors"]


HOLD = """
    from pathlib import Path
    from neutral_train.checkpoint.lock import exclusive
    with exclusive(Path("work_dir")):
        print("held", flush=True)
        input()
"""


def test_a_deleted_folder_is_locked_again(trainer_for):
    errors = []
    trainer = trainer_for(log_period=1)
    trainer.register_hook(at(1, lambda: shutil.rmtree("work_dir")))
    trainer.register_hook(at(2, lambda: errors.append(run_warm(HOLD, status=1)[1])))
    trainer.train()
    assert f"in use by process {os.getpid()}" in errors[0]


def test_a_deleted_folder_that_another_run_has_taken_is_left_to_it(trainer_for):
    def replace():
        shutil.rmtree("work_dir")
        jobs.append(Job(HOLD))
        assert jobs[0].stdout.readline() == "held\n"

    jobs = []
    trainer = trainer_for()
    trainer.register_hook(at(1, replace))
    with pytest.raises(UsageError, match="in use by process"):
        trainer.train()
    with jobs[0] as other:
        other.finish(typed="\n")
    assert set(os.listdir("work_dir")) <= {".lock", LOG.name}


def test_a_log_that_is_set_aside_before_the_hooks_starts_anew(trainer_for, warnings_logged):
    def set_aside(trainer):
        logging.getLogger("neutral_train").info("earlier")
        LOG.rename("work_dir/old.txt")

    trainer = trainer_for()
    trainer.register_hook(hook(priority=1, before_train=set_aside))
    trainer.train()
    assert not warnings_logged()
    assert Path("work_dir/old.txt").read_text().endswith("earlier\n")
    assert LOG.read_text().count("Epoch: [") == 2 and "earlier" not in LOG.read_text()


def test_a_full_disk_gives_one_message_for_each_file_and_loses_nothing(kit):
    script = """
        import resource, signal, sys, neutral_train as nt, support
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        def limit(trainer):  # Writes then fail as on a full disk, the first of them half way.
            is_full = trainer.cur_iter < 20
            resource.setrlimit(resource.RLIMIT_FSIZE, (700, usual[1]) if is_full else usual)
        kit = support.kit_for(sys.argv[1])
        parts = kit.mlp(), nt.optim.SGD(0.1), None, kit.batches()
        trainer = nt.Trainer(*parts, max_iters=24, log_period=1, checkpoint_period=0, loss_fn="mse")
        trainer.register_hook(support.hook(before_iter=limit))
        trainer.train()
    """
    output, errors = run_warm(script, kit.name)
    assert "Traceback" not in output + errors
    for path in (LOG, "work_dir/metrics.jsonl", "work_dir/tb_logs/events"):
        assert output.count(f"Cannot write {os.path.abspath(path)}") == 1
    assert steps(jsonl_points()["lr"]) == steps(tensorboard_points()["lr"]) == list(range(24))
    assert LOG.read_text().count("Iter: [") == 24


LOSE_THE_CONSOLE = """
    import logging, os, sys, neutral_train as nt, support
    kit, how = support.kit_for(sys.argv[1]), sys.argv[2]
    if how == "own handler":
        logging.basicConfig(level="INFO", stream=sys.stdout)
    def chat(trainer):
        if trainer.cur_iter == 1:
            print("ready", flush=True)
            sys.stdout.close() if how == "closed" else input()
        print("from a hook", flush=True)
    parts = kit.mlp(), nt.optim.SGD(0.1), None, kit.batches()
    trainer = nt.Trainer(*parts, max_epochs=2, log_period=1, loss_fn="mse")
    trainer.register_hook(support.hook(after_iter=chat))
    trainer.train()
    if how != "closed":
        print("left for the last flush")
"""


@pytest.mark.parametrize("how", ["closed", "pipe", "own handler", "terminal"])
def test_a_console_that_goes_away_does_not_matter(kit, how):
    ours, theirs = pty.openpty() if how == "terminal" else os.pipe()
    streams = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": subprocess.PIPE}
    command, env = python_command(LOSE_THE_CONSOLE, kit.name, how), environment(TERM="xterm")
    with subprocess.Popen(command, env=env, text=True, **streams) as process:
        os.close(theirs)
        with open(ours, "rb") as console:
            assert any(b"ready" in line for line in console)
        _, errors = process.communicate("\n")
    assert process.returncode == 0 and "Error" not in errors, errors
    assert checkpoint_names() == ["epoch_0.safetensors", "epoch_1.safetensors"]
    assert LOG.read_text().count("Epoch: [") == 6


def test_no_standard_output_at_all(trainer_for, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdout", None)
    trainer_for().train()
    assert capsys.readouterr().err == "" and LOG.read_text().count("Epoch: [") == 2


def test_similar_names_stay_apart_across_a_resume(trainer_for):
    names = ["AP/red cell", "AP/red_cell", "epoch", "metric/epoch", "format_version", "AP/red+cell"]

    def record(trainer):
        for number, name in enumerate(names):
            if trainer.cur_iter % 2 or number % 2:  # So that their last steps differ.
                trainer.log(smooth=False, **{name: 100 * number + trainer.cur_iter})

    def build():
        trainer = trainer_for(max_iters=8, checkpoint_period=3, log_period=1)
        trainer.register_hook(hook(after_iter=record))
        return trainer

    crashing = build()
    crashing.register_hook(at(5, lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        crashing.train()
    build().train()
    keys = [*names[:2], *(f"metric/{name}" for name in names[2:5]), names[5]]
    tags = ["AP/red_cell_3", *names[1:5], "AP/red_cell_2"]
    in_file, on_board = jsonl_points(), tensorboard_points()
    for number, (key, tag) in enumerate(zip(keys, tags, strict=True)):
        expected = [(n, 100 * number + n) for n in range(8) if n % 2 or number % 2]
        assert in_file[key] == on_board[tag] == expected
    records = list(map(json.loads, Path("work_dir/metrics.jsonl").read_text().splitlines()))
    assert [(r["epoch"], r["format_version"]) for r in records] == [(n // 3, 1) for n in range(8)]


def test_images_with_similar_tags_stay_apart(trainer_for):
    trainer = trainer_for()
    for tag in ("a_b", "a b", "a_b"):
        trainer.log_image(tag, [[0.5]])
    events = tensorboard_events()
    assert [len(events.Images(tag)) for tag in ("a_b", "a_b_2")] == [2, 1]


def test_names_stay_text(trainer_for, capsys, caplog):
    name, shown = "loss\x1b[2J\nx", r"loss\x1b[2J\nx"
    trainer = trainer_for(loss_fn=lambda output, target: {name: ((output - target) ** 2).mean()})
    trainer.register_hook(nt.BestCheckpointHook(name, "min"))

    def fail(trainer):
        raise RuntimeError("no \x1b[2J")

    trainer.register_hook(hook(after_train=fail))
    with pytest.raises(RuntimeError):
        trainer.train()
    for text in (capsys.readouterr().out, LOG.read_text(), "".join(caplog.messages)):
        assert "\x1b" not in text and f"  {shown}: " in text and f"Best {shown} so far" in text
    assert name in jsonl_points()


def test_names_stay_text_in_the_bar():
    from neutral_train.hooks.log_lines import bar_status

    storage = MetricStorage()
    storage.update(0, **{"loss\x1b\n": 2.0})
    assert bar_status(storage, None) == r"loss\x1b\n 2  ETA ?"


STAGES = "before_train before_epoch before_iter after_backward after_iter after_epoch after_train"


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_iters": 6}], ids=str)
@pytest.mark.parametrize("stage", STAGES.split())
def test_clearing_the_metrics_costs_no_point(kit, trainer_for, stage, limit):
    def train(work_dir, *hooks):
        trainer = trainer_for(work_dir=work_dir, log_period=4, **limit)
        trainer.register_hooks([nt.EvalHook(1, lambda: {"score": trainer.cur_iter}), *hooks])
        trainer.train()
        return kit.weights(trainer.model), jsonl_points(work_dir)

    weights, points = train("cleared", hook(**{stage: lambda t: t.metric_storage.clear()}))
    expected_weights, expected = train("plain")
    assert_same_bits(weights, expected_weights)
    assert points["score"] == expected["score"]
    assert {n: steps(p) for n, p in points.items()} == {n: steps(p) for n, p in expected.items()}


def test_cleared_metrics_start_again_and_stay_cleared_when_loaded():
    storage, loaded = MetricStorage(), MetricStorage()
    storage.update(0, a=1, b=5)
    storage.clear()
    storage.update(1, a=3)
    loaded.load_state_dict(storage.state_dict())
    for each in (storage, loaded):
        assert each.values_maybe_smooth == {"a": (1, 3)} and list(each) == ["a"]
        assert each.last_points() == {"a": (1, 3), "b": (0, 5)}
        assert [each.num_recorded(name) for name in "abc"] == [2, 1, 0]
