"""MLflow and W&B on their real clients, read back with their own readers."""

import json
import math
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import neutral_train as nt
from support import hook, run, stop_after

ODD = ["f1 (macro)", "f1 [macro]", "../up", "/a//b/", "x" * 300, "step", "_step"]
SCORES = [(2, 1.0), (5, 2.5), (8, 4.0), (9, 4.5)]


@pytest.fixture
def train(trainer_for):
    def train(logger, *hooks, max_iters=10, **options):
        def scores():
            return {"score": trainer.cur_iter / 2, "bad": math.nan, "huge": math.inf} | {
                name: number for number, name in enumerate(ODD)
            }

        trainer = trainer_for(
            max_iters=max_iters, checkpoint_period=4, log_period=2, loggers=logger
        )
        image = hook(
            after_iter=lambda t: t.cur_iter == 1 and t.log_image("é/a", np.uint8([[1, 9]]))
        )
        trainer.register_hooks([nt.EvalHook(3, scores), image, *hooks])
        trainer.train(**options)
        return logger

    return train


@pytest.fixture
def warnings_logged(caplog):
    """Without those of the trackers' own packages."""
    return lambda: [
        text for name, level, text in caplog.record_tuples if name == "neutral_train" and level > 20
    ]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"  # It takes seconds to make.


def history(logger, key):
    points = logger.client.get_metric_history(logger.run_id, key)
    return sorted((point.step, point.value) for point in points)


def test_mlflow_has_one_run_after_a_stop_and_a_kill(kit, train, store, warnings_logged):
    def tracked():
        [found] = logger.client.search_runs(
            [logger.client.get_experiment_by_name(name).experiment_id]
        )
        return found

    name = f"resumed {kit.name}"
    logger, before = nt.loggers.MLflowLogger(name, tracking_uri=store), random.getstate()
    train(logger, stop_after(2), max_iters=9)
    assert tracked().info.status == "KILLED" and random.getstate() == before
    train(nt.loggers.MLflowLogger(name, tracking_uri=store), stop_after(5))
    Path("work_dir/checkpoints/iter_5.safetensors").unlink()  # A kill would not have saved it.
    train(nt.loggers.MLflowLogger(name, tracking_uri=store))
    data = tracked().data
    assert tracked().info.status == "FINISHED" and not warnings_logged()
    assert history(logger, "score") == SCORES
    assert [step for step, _ in history(logger, "iter_time")] == [1, 2, 3, 5, 7, 9]
    assert [math.isnan(value) for _, value in history(logger, "bad")] == [True] * 4
    assert len(history(logger, "huge")) == 4
    assert len(data.metrics) == 4 + 3 + len(ODD) and data.metrics["f1 _macro__2"] == 1
    assert (data.params["optimizer.name"], data.params["optimizer.lr"]) == ("SGD", "0.1")
    assert (data.params["trainer.max_iters"], data.tags["latest.trainer.max_iters"]) == ("9", "10")
    [picture] = Path(tracked().info.artifact_uri.removeprefix("file://")).glob("images/*.png")
    assert np.asarray(Image.open(picture))[0, :, 0].tolist() == [1, 9]


def test_mlflow_starts_anew_with_the_run_or_where_its_own_is_gone(train, store, warnings_logged):
    logger = nt.loggers.MLflowLogger(tracking_uri=store)
    first = train(logger).run_id
    second = train(logger, stop_after(3), auto_resume=False).run_id
    assert history(logger, "score") == SCORES[:1]
    logger.client.delete_run(second)
    with pytest.raises(ZeroDivisionError):
        train(logger, hook(after_train=lambda t: 1 / 0))
    assert len({first, second, logger.run_id}) == 3 and len(warnings_logged()) == 1
    assert logger.client.get_run(logger.run_id).info.status == "FAILED"


def test_mlflow_leaves_the_users_run_open(train, store, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    with mlflow.start_run() as own:
        logger = train(nt.loggers.MLflowLogger())
        assert logger.run_id == own.info.run_id and history(logger, "score") == SCORES
        assert logger.client.get_run(logger.run_id).info.status == "RUNNING"


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.teardown()


def records(path):
    """Return the records in one of W&B's files, by their type."""
    output = run([sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]).stdout
    found = {}
    for record in map(json.loads, output.splitlines()):
        found.setdefault(record["type"], []).append(record.get(record["type"]))
    return found


def points(parts, name):
    rows = [record["item"] for part in parts for record in part["history"]]
    return [(row["step"], row[name]) for row in rows if name in row]


def test_wandb_has_one_run_after_a_stop(train, wandb, warnings_logged):
    earlier = hook(after_train=lambda t: t.log(iter=0, earlier=3))  # W&B's own step cannot go back.
    train(nt.loggers.WandbLogger("p", dir="first"), stop_after(4))
    train(nt.loggers.WandbLogger("p", dir="second", settings=wandb.Settings(quiet=True)), earlier)
    parts = [records(f"{folder}/wandb") for folder in ("first", "second")]
    assert len({part["run"][0]["run_id"] for part in parts}) == 1 and parts[1]["run"][0]["resume"]
    assert [part["exit"][0].get("exit_code", 0) for part in parts] == [255, 0]
    assert points(parts, "score") == SCORES and points(parts, "earlier") == [(0, 3)]
    assert points(parts, "step_2") == [(step, 5) for step, _ in SCORES]
    assert points(parts, "é/a.width") == [(1, 2)] and not warnings_logged()
    assert any(each["update"].get("optimizer", {}).get("lr") == 0.1 for each in parts[1]["config"])
    [picture] = Path("first").rglob("*.png")
    assert np.asarray(Image.open(picture))[0, :, 0].tolist() == [1, 9]


def test_wandb_leaves_a_sweeps_run_open_and_its_settings_alone(train, wandb):
    with wandb.init(config={"optimizer": "mine"}) as own:
        assert train(nt.loggers.WandbLogger()).run_id == own.id and wandb.run is own
        assert (own.config["optimizer"], own.config["loss"]) == ("mine", "mse")
