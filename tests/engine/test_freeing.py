"""A search trains many models in one process, and the garbage collector cannot see a GPU fill."""

import copy
import gc
import logging
import weakref
from contextlib import suppress

import pytest

import neutral_train as nt
from support import assert_same_bits, differ, hook, stop_after


@pytest.fixture
def without_the_collector():
    gc.disable()
    logging.disable()  # pytest would keep the record of a failure, with its frames.
    yield
    logging.disable(logging.NOTSET)
    gc.enable()


@pytest.mark.parametrize("ending", ["limit", "stop", "failure", "resumed", "never trained"])
@pytest.mark.parametrize("native", [False, True])
def test_a_dropped_trainer_frees_its_model(kit, trainer_for, without_the_collector, ending, native):
    def run(work_dir):
        model, batches = kit.mlp(norm=True), kit.batches()
        optimizer = kit.native_adam(model, 0.1) if native else nt.optim.Adam(0.1)
        trainer = trainer_for(
            model, optimizer, nt.schedules.Cosine(), accumulate=2, work_dir=work_dir
        )
        trainer.ema = nt.EMAHook(0.5)
        evaluation = nt.EvalHook(1, lambda: nt.evaluate(model, batches, "mse"))
        trainer.register_hooks([trainer.ema, evaluation, nt.BestCheckpointHook("mse", "min")])
        if ending in ("stop", "resumed"):
            trainer.register_hook(stop_after(1))
        elif ending == "failure":
            trainer.register_hook(hook(after_epoch=lambda _: 1 / 0))
        with suppress(ZeroDivisionError):
            ending == "never trained" or trainer.train()
        weight = nt.get_trainable_parameters(model)[0]
        # A Gluon block refers to itself, so only the collector can free one.
        freed = (trainer, model, weight, trainer.optimizer) if kit.name == "torch" else [trainer]
        return [weakref.ref(each) for each in freed]

    run("work_dir" if ending == "resumed" else "first")  # Some imports keep their callers' frames.
    assert {reference() for reference in run("work_dir")} == {None}


def test_a_hook_that_is_kept_still_works(kit, trainer_for):
    trainer, ema = trainer_for(model := kit.mlp()), nt.EMAHook(0.5)
    trainer.register_hook(ema)
    copy.copy(trainer)  # Dropping that takes nothing from this one.
    trainer.train()
    with ema.averaged():
        expected = kit.weights(model)
    del trainer
    with ema.averaged():
        assert_same_bits(kit.weights(model), expected)
    assert differ(kit.weights(model), expected) and ema.trainer.cur_iter == 5
