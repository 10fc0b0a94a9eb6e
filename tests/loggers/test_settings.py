"""What a Python run records of its settings."""

import argparse
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml

import neutral_train as nt
from support import stop_after


def saved(path="work_dir/run_settings.yaml"):
    return yaml.safe_load(Path(path).read_text())


class Scaled:
    def __init__(self, factor, api_key, source):
        self.factor, self.api_key, self.source = factor, api_key, source

    def __call__(self, output, target):
        return self.factor * ((output - target) ** 2).mean()


def test_settings_are_plain_values_without_secrets(trainer_for):
    class Keeper(nt.loggers.Logger):
        def log_settings(self, settings):
            self.settings = settings

    (batch, *_), keeper = trainer_for().data_loader, Keeper()
    arrays = (np.zeros((10, each.shape[1]), "float32") for each in batch)
    trainer = trainer_for(
        optimizer=nt.optim.Adam(0.5, weight_decay=0.25),
        scheduler=nt.schedules.MultiStep([1], 0.5),
        loader=nt.data.Loader(nt.data.ArrayDataset(*arrays), 4, shuffle=True),
        loss_fn=Scaled(np.float32(2), "hunter2", object()),
        batch_weight=partial(lambda batch, size: size, size=4),
        max_time=timedelta(hours=1),
        warmup_t=2,
        loggers=[keeper],
    )
    trainer.run_state.settings["args"] = argparse.Namespace(db="x://a:hunter2@b", thing=object())
    trainer.max_epochs = 3
    trainer.train()
    text, settings = Path("work_dir/run_settings.yaml").read_text(), saved()
    assert keeper.settings == settings and "hunter2" not in text and "0x" not in text
    assert settings["model"]["name"] == type(trainer.model).__name__
    assert {"name": "Adam", "lr": 0.5, "weight_decay": 0.25}.items() <= settings[
        "optimizer"
    ].items()
    assert settings["schedule"] == {"name": "MultiStep", "milestones": [1], "gamma": 0.5}
    assert {"batch_size": 4, "num_samples": 10, "shuffle": True}.items() <= settings["data"].items()
    assert settings["loss"] == {
        "name": "Scaled",
        "factor": 2,
        "api_key": "<masked>",
        "source": "object",
    }
    assert {"max_epochs": 3, "max_time": 3600}.items() <= settings["trainer"].items()


@pytest.mark.parametrize(
    "kit", [pytest.param("torch", marks=pytest.mark.needs("torch"))], indirect=True
)
def test_a_schedule_that_moves_the_optimizers_settings_does_not_change_them(kit, trainer_for):
    import torch

    for stop in (stop_after(2), None):
        first, *others = (model := kit.mlp()).parameters()
        groups = [{"params": [first], "weight_decay": 0.5}, {"params": others}]
        optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        trainer = trainer_for(model, optimizer, schedule)
        trainer.register_hooks([stop])
        trainer.train()
    assert [path.name for path in Path("work_dir").glob("*.yaml")] == ["run_settings.yaml"]
    assert (saved()["optimizer"]["weight_decay"], saved()["optimizer"]["max_lr"]) == ([0.5, 0], 0.1)
    assert saved()["schedule"]["total_steps"] == 6


def test_earlier_settings_are_kept_and_go_with_their_run(trainer_for):
    for epochs in (1, 2):
        trainer_for(max_epochs=epochs).train()
    trainer_for(max_epochs=3).train(auto_resume=False)
    names = ["superseded/1/run_settings.1", "superseded/1/run_settings", "run_settings"]
    assert [saved(f"work_dir/{n}.yaml")["trainer"]["max_epochs"] for n in names] == [1, 2, 3]
