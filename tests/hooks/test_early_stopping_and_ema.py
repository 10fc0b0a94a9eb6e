import math

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import assert_close, assert_same_bits, checkpoint_names, differ, hook, stop_after


def with_scores(trainer_for, scores, stopper, **options):
    trainer = trainer_for(max_epochs=len(scores), **options)
    trainer.register_hooks([stopper, nt.EvalHook(1, lambda: {"score": scores[trainer.cur_epoch]})])
    return trainer


@pytest.mark.parametrize(
    ("scores", "settings", "last_epoch"),
    [
        ([3, 2, 2, 1, 4, 1, 0, 0], {"mode": "min"}, 5),
        ([1, 2, 3, 4], {"mode": "max"}, 3),
        ([1, 2, 3, 4], {"mode": "max", "min_delta": 2}, 2),
        ([math.nan, 1, math.nan, math.nan, 9], {"mode": "max"}, 3),
    ],
)
def test_early_stopping(trainer_for, scores, settings, last_epoch):
    stopper = nt.EarlyStoppingHook("score", patience=2, **settings)
    trainer = with_scores(trainer_for, scores, stopper, checkpoint_period=0)
    trainer.train()
    assert trainer.cur_epoch == last_epoch
    assert checkpoint_names() == [f"epoch_{last_epoch}.safetensors"]


def test_patience_survives_a_resume_and_a_stopped_run_stays_stopped(trainer_for):
    last_epochs = []
    for patience, stop in [(3, 5), (3, None), (3, None), (4, None)]:
        stopper = nt.EarlyStoppingHook("score", "min", patience)
        trainer = with_scores(trainer_for, [1] * 9, stopper)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        last_epochs.append(trainer.cur_epoch)
    assert last_epochs == [1, 3, 3, 4]


def test_a_metric_that_no_evaluation_gives_is_refused_and_nothing_is_lost(trainer_for):
    with pytest.raises(nt.errors.UsageError, match="Did you mean 'score'"):
        with_scores(trainer_for, [1, 1], nt.EarlyStoppingHook("scores", "min", 1)).train()
    assert nt.read_checkpoint("work_dir").num_epochs_completed == 1


def test_a_metric_that_a_hook_may_yet_log_is_only_reported(trainer_for, warnings_logged):
    trainer = with_scores(trainer_for, [1, 1], nt.EarlyStoppingHook("scores", "min", 1))
    trainer.register_hook(hook(after_epoch=lambda t: None))
    trainer.train()
    assert ["Did you mean 'score'" in text for text in warnings_logged()] == [True]


def test_the_average_follows_numpy_over_updates_that_were_made(kit, trainer_for):
    model, batches = kit.mlp(dtype="float64", norm=True), kit.batches(6, dtype="float64")
    batches[3] = (batches[3][0] * np.nan, batches[3][1])
    expected, ema = kit.weights(model), nt.EMAHook(0.75)

    def follow(trainer):
        if trainer.inner_iter in (1, 5):
            for name, values in kit.weights(model).items():
                expected[name] = 0.75 * expected[name] + 0.25 * values

    trainer = trainer_for(model, loader=batches, accumulate=2, on_nonfinite="skip")
    trainer.register_hooks([ema, hook(after_iter=follow)])
    trainer.train()
    trained = kit.weights(model)
    with ema.averaged():
        assert_close(kit.weights(model), expected, 1e-14)
    assert_same_bits(kit.weights(model), trained)


def test_evaluation_sees_the_average_and_training_does_not(kit, trainer_for):
    plain, averaged, seen = trainer_for(max_iters=4, work_dir="a"), trainer_for(max_iters=4), []

    def evaluate():
        seen.append(kit.weights(averaged.model))
        averaged.save_checkpoint("during_evaluation")

    ema = nt.EMAHook(0.5)
    averaged.register_hooks([ema, nt.EvalHook(2, evaluate)])
    plain.train()
    averaged.train()
    assert_same_bits(kit.weights(averaged.model), kit.weights(plain.model))
    assert differ(seen[-1], kit.weights(plain.model))
    loaded, loaded_ema = trainer_for(max_iters=4), nt.EMAHook(0.5)
    loaded.load_checkpoint("work_dir/checkpoints/during_evaluation")
    loaded.register_hook(loaded_ema)
    assert_same_bits(kit.weights(loaded.model), kit.weights(plain.model))
    with loaded_ema.averaged():
        assert_same_bits(kit.weights(loaded.model), seen[-1])


def test_the_average_of_a_deferred_layer_starts_at_its_initial_weights(kit, trainer_for):
    model, ema, initial = kit.deferred_linear(2), nt.EMAHook(0.5), []
    trainer = trainer_for(model, max_iters=1)
    trainer.register_hooks([ema, hook(after_backward=lambda t: initial.append(kit.weights(model)))])
    with pytest.raises(UsageError, match="no average yet"), ema.averaged():
        pass
    trainer.train()
    expected = {name: (initial[0][name] + end) / 2 for name, end in kit.weights(model).items()}
    with ema.averaged():
        assert_close(kit.weights(model), expected, 1e-6)


def test_a_mask_with_infinities_is_left_alone(kit, trainer_for):
    mask = kit.linear(1, 2)
    nt.set_value(mask.bias, [0, -np.inf])
    nt.freeze_module(mask)
    model = kit.module(lambda self, x: self.net(x), net=kit.mlp(), mask=mask)
    trainer, ema = trainer_for(model), nt.EMAHook(0.9)
    trainer.register_hook(ema)
    trainer.train()
    with ema.averaged():
        assert kit.weights(mask)["bias"].tolist() == [0, -np.inf]
