import os

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import hook, tensorboard_points


def test_only_the_console_and_what_was_named_are_written(trainer_for, capsys):
    trainer = trainer_for(work_dir=None, loggers=[nt.loggers.CSVLogger("mine.csv")])
    image = hook(after_epoch=lambda t: t.log_image("a", np.zeros((2, 2))))
    trainer.register_hooks([image, nt.LoggerHook(2), nt.debug.WatchHook(period=2)])
    trainer.train()
    trainer.max_epochs = 3
    trainer.train()
    assert os.listdir() == ["mine.csv"] and capsys.readouterr().out.count("Epoch: [") == 6
    assert np.loadtxt("mine.csv", delimiter=",", skiprows=1)[:, 0].tolist() == [1, 2, 4, 5, 7, 8]


def test_tensorboard_writes_to_a_folder_that_is_named(trainer_for):
    trainer = trainer_for(work_dir=None)
    trainer.register_hook(nt.LoggerHook(tb_log_dir="log_dir"))
    trainer.train()
    assert os.listdir() == ["log_dir"] and len(tensorboard_points("log_dir")["lr"]) == 2


def test_a_table_needs_a_file(trainer_for):
    with pytest.raises(UsageError, match="CSVLogger has nowhere to write"):
        trainer_for(work_dir=None, loggers=[nt.loggers.CSVLogger()]).train()
