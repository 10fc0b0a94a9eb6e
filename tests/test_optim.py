import itertools

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from neutral_train.testing.conformance import SPECS
from support import assert_close, kit_for, rates_used


@pytest.mark.needs("torch", "mxnet")
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
def test_both_backends_end_together_after_200_steps(spec):
    weights = []
    for name in ("torch", "mxnet"):
        kit = kit_for(name)
        model, batches = kit.mlp((4, 16, 2), "float64"), kit.batches(5, dtype="float64")
        options = {"by_epoch": False, "warmup_t": 20, "clip_grad_norm": 0.5, "checkpoint_period": 0}
        parts = model, spec, nt.schedules.Cosine(200), batches
        trainer = nt.Trainer(*parts, max_iters=200, loss_fn="mse", work_dir=name, **options)
        trainer.train()
        weights.append(kit.weights(model))
    assert trainer.metric_storage["grad_norm"].global_avg > 0.1
    assert_close(*weights, 5e-6)


def changes_by_decay_alone(kit, trainer_for, model, spec):
    """With no gradient, SGD shrinks each weight by lr * weight_decay."""
    for parameter in nt.get_trainable_parameters(model):
        nt.set_value(parameter, 1.0)
    trainer_for(model, spec, max_iters=1, loss_fn=lambda out, _: (out * 0).mean()).train()
    weights = kit.weights(model)
    return {name: float(1 - weights[name].mean()) for name in weights if "running" not in name}


def test_groups_by_pattern(kit, trainer_for):
    layers = {
        "backbone": kit.sequential(kit.linear(4, 3), kit.batch_norm(3)),
        "head": kit.linear(3, 2),
    }
    model = kit.module(lambda self, x: self.head(self.backbone(x)), **layers)
    groups = {
        "backbone": {"lr_mult": 0.5},
        "*.bias": {"weight_decay": 0},
        ":norm": {"weight_decay": 0.125},
        "backbone.1.gamma": {"lr": 1.0},
    }
    spec = nt.optim.SGD(0.5, weight_decay=0.5, groups=groups)
    assert changes_by_decay_alone(kit, trainer_for, model, spec) == {
        "backbone.0.weight": 0.25 * 0.5,
        "backbone.0.bias": 0,
        "backbone.1.weight": 1.0 * 0.125,
        "backbone.1.bias": 0.25 * 0.125,
        "head.weight": 0.5 * 0.5,
        "head.bias": 0,
    }


def test_each_group_follows_the_schedule_from_its_own_base(trainer_for):
    spec = nt.optim.AdamW(0.1, groups={"0": {"lr": 0.01}, "2.*": {"lr": 0.4}})
    trainer = trainer_for(optimizer=spec, scheduler=nt.schedules.Exponential(0.5))
    rates = rates_used(trainer)
    trainer.train()
    assert rates == [0.1] * 3 + [0.05] * 3
    assert trainer.lr_scheduler.get_last_lr() == [0.025, 0.0025, 0.1]


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("rule", [nt.optim.SGD, nt.optim.AdamW])
@pytest.mark.parametrize("kit", ["mxnet"], indirect=True)
def test_gluons_multipliers_are_honoured(kit, trainer_for, rule):
    model = kit.linear(4, 2)
    model.weight.lr_mult, model.bias.wd_mult = 0.5, 0.25
    changes = changes_by_decay_alone(kit, trainer_for, model, rule(0.5, weight_decay=0.5))
    assert changes == {"weight": 0.125, "bias": 0.0625}


@pytest.mark.parametrize("spec", [*SPECS[:3], SPECS[4]], ids=repr)
def test_many_arrays_of_mixed_sizes_follow_the_same_rule(kit, trainer_for, spec):
    """More arrays than one fused call takes, beside one too large for it, and for SGD in NumPy."""
    from neutral_train.testing.reference import ReferenceOptimizer

    sizes = [4, 600, 600, *[3] * 35, 2]
    model = kit.sequential(*(kit.linear(a, b, "float64") for a, b in itertools.pairwise(sizes)))
    expected = kit.weights(model)
    rules = {name: ReferenceOptimizer(spec) for name in expected}

    class Follow(nt.HookBase):
        def after_backward(self):
            for name, gradient in kit.gradients(model).items():
                values = expected[name], kit.numpy(gradient), spec.lr, spec.weight_decay
                expected[name] = rules[name].updated(*values)

    trainer = trainer_for(model, spec, max_iters=3, loss_fn=lambda out, _: out.tanh().mean() / 100)
    trainer.register_hook(Follow())
    trainer.train()
    assert_close(kit.weights(model), expected, 1e-6)


def test_the_norm_of_a_large_gradient_is_accurate(kit, trainer_for):
    inputs = np.random.RandomState(0).rand(1, 2000).astype("float32")
    options = {"clip_grad_norm": 1.0, "max_iters": 1, "loss_fn": lambda output: output.sum()}
    trainer = trainer_for(kit.linear(2000, 1200, bias=False), loader=[(inputs,)], **options)
    trainer.train()
    exact = np.sqrt(1200 * (inputs.astype("float64") ** 2).sum())
    assert trainer.metric_storage["grad_norm"].latest == pytest.approx(exact, rel=2e-4)


def test_a_rate_too_small_for_float32_is_no_error(kit, trainer_for):
    for number, spec in enumerate([nt.optim.SGD(1e-40, 0.9), nt.optim.Adam(1e-40)]):
        trainer = trainer_for(optimizer=spec, work_dir=str(number))
        trainer.train()
        assert_close(kit.weights(trainer.model), kit.weights(kit.mlp()), 0)


def test_a_pattern_that_matches_nothing_is_an_error(kit, trainer_for):
    model = kit.module(lambda self, x: self.backbone(x), backbone=kit.linear(4, 2))
    with pytest.raises(UsageError, match=r"matches no parameter.*Did you mean 'backbone'"):
        trainer_for(model, nt.optim.SGD(0.1, groups={"bakbone.*": {"lr": 0}}))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nt.optim.SGD(-1), "lr must be"),
        (lambda: nt.optim.SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: nt.optim.Adam(betas=(0.9, 1.0)), "betas must be"),
        (lambda: nt.optim.RMSprop(weight_decay="0.1"), "without quotes"),
        (lambda: nt.optim.AdamW(groups=["*.bias"]), "must map patterns"),
        (lambda: nt.optim.AdamW(groups={"*": {"weightdecay": 0}}), "Did you mean 'weight_decay'"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_the_defaults_are_pytorchs(name):
    import inspect

    import torch

    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    ours = vars(getattr(nt.optim, name)(**({"lr": 1e-3} if name == "SGD" else {})))
    assert ours == {"groups": {}} | {key: theirs[key].default for key in ours if key != "groups"}
