"""Users' code can do what the built-in hooks do, and its names cannot collide with ours."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from neutral_train import debug
from support import ROOT, assert_same_bits, checkpoint_names, stop_after

NAMES = ("_step", "_state", "_loop", "_model", "_hooks", "_progress", "_after_update", "state")


def test_a_subclass_and_a_hook_may_use_any_private_name(kit, trainer_for):
    def fail(self, *args):
        raise AssertionError("The library has called the user's private method.")

    class Assigning(nt.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            vars(self).update(dict.fromkeys(NAMES, 0))

    methods = dict.fromkeys((*NAMES, "_after_boundary", "_before_save", "_is_users"), fail)
    (plain := trainer_for(work_dir="plain")).train()
    for kind in (Assigning, type("Defining", (nt.Trainer,), methods)):
        for stop in (stop_after(3), None):
            trainer = trainer_for(kind=kind, work_dir=kind.__name__)
            trainer.register_hooks([type("Hook", (nt.HookBase,), methods)(), stop])
            trainer.train()
        assert_same_bits(kit.weights(trainer.model), kit.weights(plain.model))


def test_the_bases_have_no_private_name_that_a_subclass_could_hit(trainer_for):
    trainer = trainer_for()
    trainer.train()
    names = [*dir(trainer), *dir(nt.HookBase)]
    assert [name for name in names if name.startswith("_") and "__" not in name] == []


def test_the_built_in_hooks_touch_no_private_attribute_of_the_run():
    files = {*(ROOT / "neutral_train/hooks").glob("*.py"), inspect.getfile(debug.WatchHook)}
    files |= set((ROOT / "neutral_train/loggers").glob("*.py"))
    trees = (ast.parse(Path(file).read_bytes()) for file in files)
    reads = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Attribute)]
    of_the_run = ("trainer", "state", "storage", "scheduler", "progress", "hooks", "logger")
    assert len(reads) > 500
    assert not [
        ast.unparse(node)
        for node in reads
        if node.attr.startswith("_") and ast.unparse(node.value).endswith(of_the_run)
    ]


class Average(nt.HookBase):
    """An average of the weights that evaluations see, in a user's words."""

    def __init__(self):
        self.averages = {}

    def before_train(self):
        run = self.trainer.run_state
        first = {name: run.backend.arrays.copy(a) for name, a in run.model.state().items()}
        self.averages = self.averages or first

    def after_update(self):
        run = self.trainer.run_state
        weights = [run.model.state()[name] for name in self.averages]
        run.backend.arrays.move_towards(list(self.averages.values()), weights, 0.25)

    def state_dict(self):
        return {"averages": self.averages}

    def load_state_dict(self, state):
        self.averages = state["averages"]


def test_a_users_moving_average_equals_ours(trainer_for):
    for stop in (stop_after(3), None):
        trainer = trainer_for(accumulate=2)
        trainer.register_hooks([Average(), nt.EMAHook(0.75), stop])
        trainer.train()
    saved = nt.read_checkpoint("work_dir")
    assert_same_bits(saved.hooks["Average"]["averages"], saved.hooks["EMAHook"]["averages"])
    assert not np.array_equal(saved.hooks["Average"]["averages"]["0.bias"], saved.weights["0.bias"])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_users_periodic_saving_equals_ours(trainer_for, accumulate):
    class EveryThird(nt.HookBase):
        def after_iter(self):
            if self.every_n_iters(3):
                self.trainer.request_checkpoint()

        def after_checkpoint(self):
            self.trainer.prune_checkpoints(3)

    options = {"max_iters": 13, "accumulate": accumulate}
    own = trainer_for(checkpoint_period=0, **options)
    own.register_hook(EveryThird())
    own.train()
    trainer_for(checkpoint_period=3, max_num_checkpoints=3, work_dir="ours", **options).train()
    assert checkpoint_names() == checkpoint_names("ours") and len(checkpoint_names()) == 3


def test_periodic_files_pass_through_an_overridden_save_and_are_still_pruned(trainer_for):
    sizes = []

    class Uploading(nt.Trainer):
        def save_checkpoint(self, file_name):
            super().save_checkpoint(Path(file_name))
            sizes.append(Path(self.ckpt_dir, file_name).stat().st_size)

    trainer_for(kind=Uploading, max_epochs=4, max_num_checkpoints=2).train()
    assert (len(sizes), len(checkpoint_names())) == (4, 2)
