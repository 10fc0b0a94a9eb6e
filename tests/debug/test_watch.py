import numpy as np
import pytest

import neutral_train as nt
from support import stop_after, tensorboard_events, tensorboard_points


def test_outputs_parameters_and_gradients_equal_numpy(kit):
    model, inputs = kit.compiled(kit.mlp()), kit.data()[0]
    model(kit.array(inputs))  # A hybridized net has its trace by now.
    with nt.debug.watch(model, ["0", "Tanh" if kit.name == "torch" else "Activation"]) as watched:
        kit.backward(lambda: model(kit.array(inputs)).sum())
    weights = kit.weights(model)
    hidden = inputs @ weights["0.weight"].T + weights["0.bias"]
    gradient = (weights["2.weight"].sum(0) * (1 - np.tanh(hidden) ** 2)).T @ inputs
    assert list(watched.outputs) == ["0", "1"] and set(watched.parameters) == {"0.weight", "0.bias"}
    np.testing.assert_allclose(watched.outputs["1"], np.tanh(hidden), atol=1e-5)
    np.testing.assert_allclose(watched.gradients["0.weight"], gradient, atol=1e-4)
    assert watched.statistics()["output", "0"]["std"] == pytest.approx(hidden.std(), rel=1e-4)
    assert "gradient   0.weight" in str(watched) and not watched.findings
    model(kit.array(inputs * 2))
    np.testing.assert_allclose(watched.outputs["0"], hidden, atol=1e-5)


def test_a_pattern_that_matches_nothing_is_refused(kit):
    model = kit.module(lambda net, x: x, features=kit.mlp())
    with (
        pytest.raises(nt.errors.UsageError, match="Did you mean 'features'"),
        nt.debug.watch(model, "feature"),
    ):
        pass


def test_the_hook_writes_each_point_once_across_a_resume(kit, trainer_for):
    for stop in (4, None):
        trainer = trainer_for(kit.compiled(kit.mlp()), max_epochs=3)
        trainer.register_hooks([hook := nt.debug.WatchHook("0", 2), stop_after(stop)])
        trainer.register_hook(nt.EvalHook(1, lambda: None))
        trainer.train()
    for tag in ("output_std/0", "gradient_largest/0.weight", "parameter_mean/0.bias"):
        assert [step for step, _ in tensorboard_points()[tag]] == [0, 2, 4, 6, 8]
    first = tensorboard_points()["parameter_mean/0.bias"][0][1]
    assert first == pytest.approx(kit.weights(kit.mlp())["0.bias"].mean())
    histograms = tensorboard_events().Histograms("output/0")
    assert sum(histograms[0].histogram_value.bucket) == 64 and not hook.findings


def test_two_hooks_leave_the_model_as_it_was(kit, trainer_for):
    trainer = trainer_for(kit.compiled(kit.mlp()))
    trainer.register_hooks([nt.debug.WatchHook("0", 1), nt.debug.WatchHook("2", 1)])
    trainer.train()
    assert {"output_std/0", "output_std/2"} <= tensorboard_points().keys()
    assert "forward" not in vars(trainer.model) and getattr(trainer.model, "_active", True)


def dead(kit):
    model = kit.sequential(kit.linear(4, 8), kit.relu(), kit.linear(8, 2))
    nt.set_value(model[0].bias, np.full(8, -50))
    return model


def vanishing(kit):
    pairs = [(kit.linear(4, 4, seed=n), kit.sigmoid()) for n in range(14)]
    return kit.sequential(*(layer for pair in pairs for layer in pair), kit.linear(4, 2))


def exploding(kit):
    model = kit.sequential(kit.linear(4, 4), kit.linear(4, 4), kit.tanh(), kit.linear(4, 2))
    nt.set_value(model[1].weight, np.eye(4) * 1e6)
    return model


@pytest.mark.parametrize(
    ("build", "place"), [(dead, "'1'"), (vanishing, "of 0.weight"), (exploding, "'1'")]
)
def test_the_hook_flags_a_sick_layer_once(kit, trainer_for, build, place, warnings_logged):
    trainer = trainer_for(kit.compiled(build(kit)), nt.optim.SGD(1e-6), loader=kit.batches(1) * 3)
    trainer.register_hook(hook := nt.debug.WatchHook(period=1))
    trainer.train()
    assert [(f.check, place in f.message) for f in hook.findings] == [(build.__name__, True)]
    assert warnings_logged() == [f"At iteration 0: {hook.findings[0].message}"]
