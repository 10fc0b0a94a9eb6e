"""What a logger is sent, and what its faults do to a run."""

import csv
import math
import os
import random
import shutil
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.checkpoint import resume_rule
from neutral_train.errors import MissingDependencyError, TrainingInterrupted, UsageError
from support import assert_same_bits, hook, jsonl_points, stop_after


class Recorder(nt.loggers.Logger):
    def __init__(self):
        self.points, self.events = defaultdict(list), []

    def open(self, work_dir, resumes):
        self.events.append("resumes" if resumes else "starts")

    def log_metrics(self, metrics, step):
        for name, value in metrics.items():
            self.points[name].append((step, value))

    def log_image(self, tag, pixels, step):
        self.events.append((tag, pixels.shape, step))

    def close(self, status):
        self.events.append(status)


def scoring(trainer, period=3):
    trainer.register_hook(nt.EvalHook(period, lambda: {"score": trainer.cur_iter / 2}))
    return trainer


def at(iteration, action):
    return hook(after_iter=lambda t: t.cur_iter == iteration and action(t))


def test_each_value_arrives_once_at_its_step_and_before_the_next(trainer_for):
    recorder, counts = Recorder(), []
    trainer = scoring(trainer_for(max_iters=8, log_period=5, loggers=[recorder]))
    trainer.register_hook(hook(before_iter=lambda t: counts.append(len(recorder.points["score"]))))
    trainer.register_hook(hook(after_train=lambda t: t.log(test=0.5)))
    trainer.train()
    assert recorder.points == jsonl_points()
    assert recorder.points["score"] == [(2, 1), (5, 2.5), (7, 3.5)]
    assert counts == [0, 0, 0, 1, 1, 1, 2, 2] and recorder.points["test"] == [(7, 0.5)]
    assert recorder.events == ["starts", "finished"]


ENDINGS = {
    "request": (lambda t: t.request_stop(), "stopped"),
    "signal": (lambda t: os.kill(os.getpid(), signal.SIGTERM), "stopped"),
    "error": (lambda t: 1 / 0, "failed"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_ending_is_told_and_a_resume_repeats_nothing(trainer_for, ending):
    recorder, (action, status) = Recorder(), ENDINGS[ending]
    for end in (at(5, action), None, None):  # The third start has nothing to train.
        trainer = scoring(trainer_for(max_iters=9, loggers=[recorder]))
        trainer.register_hooks([at(1, lambda t: t.log(rare=7)), end])
        resume_rule._trained_here.clear()  # As in a new process.
        with suppress(ZeroDivisionError, TrainingInterrupted):
            trainer.train()
        assert (5, 2.5) in recorder.points["score"]
    assert recorder.points["score"] == [(2, 1), (5, 2.5), (8, 4)]
    assert recorder.points["rare"] == [(1, 7)]
    assert recorder.events == ["starts", status, "resumes", "finished"]


def test_stopping_early_is_finishing(trainer_for):
    recorder = Recorder()
    for _ in range(2):
        trainer = scoring(trainer_for(max_iters=9, loggers=recorder), 1)
        trainer.register_hook(nt.EarlyStoppingHook("score", "min", 2))
        trainer.train()
        resume_rule._trained_here.clear()  # As in a new process.
    assert recorder.events == ["starts", "finished"] and len(recorder.points["score"]) == 3


def test_only_the_same_run_in_the_same_folder_resumes(trainer_for):
    def start(checkpoint=None, **options):
        trainer_for(max_epochs=3, loggers=[recorder := Recorder()], **options).train(checkpoint)
        return recorder.events[0]

    trainer = trainer_for(max_epochs=1, loggers=[twice := Recorder()])
    trainer.train()
    trainer.max_epochs = 2
    trainer.train()
    assert twice.events == ["starts", "finished", "resumes", "finished"]
    shutil.copytree("work_dir", "moved")
    assert start(work_dir="moved") == "resumes"
    assert start("work_dir", work_dir="branch") == "starts"
    assert start("work_dir/checkpoints/epoch_0.safetensors") == "starts"


def test_images_arrive_before_during_and_after_training(trainer_for):
    trainer = trainer_for(loggers=[recorder := Recorder()])
    trainer.register_hook(at(2, lambda t: t.log_image("b", np.zeros((3, 5, 6)))))
    trainer.log_image("a", np.zeros((5, 6)))
    trainer.train()
    trainer.log_image("c", np.zeros((5, 6)))
    a, b, c = (("a", (5, 6, 3), 0), ("b", (5, 6, 3), 2), ("c", (5, 6, 3), 5))
    assert recorder.events == ["starts", a, b, "finished", "resumes", c, "finished"]


METHODS = ["open", "log_settings", "log_metrics", "flush", "state_dict", "close"]


@pytest.mark.parametrize("method", METHODS)
def test_a_logger_that_fails_says_so_once_and_changes_nothing(trainer_for, warnings_logged, method):
    def fail(self, *arguments):
        random.random()
        raise ConnectionError("no answer from db://me:hunter2@host")

    methods = {"state_dict": lambda self: {}, "load_state_dict": print, method: fail}
    trainer = trainer_for(loggers=[type("Down", (Recorder,), methods)(), sound := Recorder()])
    before = random.getstate()
    trainer.train()
    [warning] = warnings_logged()
    assert f"Down.{method} failed with ConnectionError" in warning and "hunter2" not in warning
    assert sound.points == jsonl_points() and sound.events[-1] == "finished"
    assert method == "state_dict" or random.getstate() == before


def test_a_slow_failure_is_not_waited_for_at_each_step(trainer_for, monkeypatch):
    class Slow(Recorder):
        def log_metrics(self, metrics, step):
            calls.append((step, trainer.cur_iter))
            if step == 1:
                now[0] += 60
                raise TimeoutError

    now, calls = [0.0], []
    monkeypatch.setattr("neutral_train.loggers.guarded.monotonic", lambda: now[0])
    trainer = trainer_for(log_period=1, loggers=[Slow()])
    trainer.register_hook(at(4, lambda t: now.insert(0, 1000)))
    trainer.train()
    assert calls == [(0, 0), (1, 1), (2, 4), (3, 4), (4, 4), (5, 5)]


def test_state_outlasts_a_start_that_cannot_open_or_has_no_such_logger(trainer_for):
    class Counting(nt.loggers.Logger):
        count = 0

        def open(self, work_dir, resumes):
            self.count += 1 / divisor

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    for epochs, divisor in enumerate([1, 0, None, 1], 1):
        logger = Counting()
        trainer_for(max_epochs=epochs, loggers=[] if divisor is None else [logger]).train()
    assert logger.count == 2


def test_bad_loggers_are_refused_at_once(trainer_for, monkeypatch):
    for given in (["csv"], "csv", [nt.loggers.CSVLogger]):
        with pytest.raises(UsageError, match=r"instances of nt\.loggers\.Logger"):
            trainer_for(loggers=given)
    with pytest.raises(UsageError, match="no load_state_dict"):
        trainer_for(loggers=[type("Half", (Recorder,), {"state_dict": dict})()])
    with pytest.raises(UsageError, match="no work_dir"):
        nt.loggers.CSVLogger().open(None, False)
    for package, kind in (("mlflow", nt.loggers.MLflowLogger), ("wandb", nt.loggers.WandbLogger)):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(MissingDependencyError, match=rf"\.\[{package}\]"):
            kind()


def test_a_period_of_one_does_not_smooth(trainer_for, capsys):
    trainer = trainer_for(log_period=1)
    trainer.register_hook(hook(after_iter=lambda t: t.log(n=t.cur_iter, **{"lr/9": 1})))
    trainer.train()
    assert jsonl_points()["n"] == [(n, n) for n in range(6)] and "lr/9" in jsonl_points()
    assert "  n: 5\n" in (lines := capsys.readouterr().out) and "lr/9" not in lines


def table(path="work_dir/metrics.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[0] == "step" and {len(row) for row in rows} == {len(header)}
    return {
        name: [(int(row[0]), float(row[n])) for row in rows if row[n]]
        for n, name in enumerate(header[1:], 1)
    }


def test_the_table_gains_columns_and_is_cut_back_after_a_kill(kit, trainer_for):
    def train(*hooks, **options):
        options |= {"max_iters": 9, "log_period": 1, "checkpoint_period": 4}
        trainer = scoring(trainer_for(loggers=[nt.loggers.CSVLogger()], **options))
        trainer.register_hooks([at(5, lambda t: t.log(late=-1)), *hooks])
        trainer.train()
        return kit.weights(trainer.model)

    train(stop_after(6))
    Path("work_dir/checkpoints/iter_6.safetensors").unlink()  # A kill would not have saved it.
    assert_same_bits(train(), train(work_dir="whole"))
    assert (
        table() == jsonl_points() and table()["total_loss"] == jsonl_points("whole")["total_loss"]
    )
    first = table()
    trainer_for(loggers=[nt.loggers.CSVLogger()]).train(auto_resume=False)
    assert table("work_dir/superseded/2/metrics.csv") == first and table() == jsonl_points()


def test_runs_that_share_a_file_lose_nothing(trainer_for):
    for work_dir, epochs in (("a", 1), ("b", 2), ("a", 2)):
        loggers = [nt.loggers.CSVLogger("all.csv")]
        trainer_for(work_dir=work_dir, max_epochs=epochs, loggers=loggers).train()
    assert table("all.2.csv") == jsonl_points("b")
    assert (
        table("all.1.csv")["iter_time"] + table("all.csv")["iter_time"]
        == jsonl_points("a")["iter_time"]
    )


def test_names_in_the_table_stay_text_and_apart():
    names = ["=1+1", " +a", "-a", "@a", "'=1+1", "\t=a", 'a,"b"\n', "step", "größe"]
    logger = nt.loggers.CSVLogger("a.csv")
    for step, name in enumerate(names):
        logger.log_metrics({name: math.inf}, step)
    shown = ["'=1+1", "' +a", "'-a", "'@a", "'=1+1_2", r"\t=a", r'a,"b"\n', "step_2", "größe"]
    assert table("a.csv") == {name: [(step, math.inf)] for step, name in enumerate(shown)}
