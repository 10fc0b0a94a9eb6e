import os
from pathlib import Path

import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import assert_same_bits, hook, stop_after


class Costly(nt.HookBase):
    def before_checkpoint(self):
        raise AssertionError("A save has begun.")


def test_periods_stops_and_failures_save_nothing(trainer_for):
    trainer = trainer_for(work_dir=None, max_epochs=3, max_num_checkpoints=1)
    fail = hook(after_iter=lambda t: 1 / (t.cur_iter - 7))
    trainer.register_hooks([Costly(), stop_after(4), fail])
    trainer.train()
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert (trainer.start_iter, os.listdir()) == (5, [])


def test_only_an_absolute_name_is_saved_and_it_resumes(kit, trainer_for):
    whole, first, second = (trainer_for(optimizer=nt.optim.Adam(), work_dir=None) for _ in "abc")
    first.register_hook(stop_after(3))
    first.train()
    with pytest.raises(UsageError, match="absolute path"):
        first.save_checkpoint("saved")
    first.save_checkpoint(Path("saved").resolve())
    second.train("saved")
    whole.train()
    assert (second.start_iter, os.listdir()) == (4, ["saved"])
    assert_same_bits(kit.weights(second.model), kit.weights(whole.model))
