"""A run that stops on one backend and finishes on the other."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.backend.registry import wrap_model
from neutral_train.backend.values import to_numpy
from neutral_train.errors import CheckpointError
from support import assert_close, assert_same_bits, jsonl_points, kit_for, stop_after, twins

SPECS = [
    nt.optim.SGD(0.05, momentum=0.9, weight_decay=1e-3),
    nt.optim.SGD(0.05, momentum=0.9, nesterov=True, groups={"*.bias": {"lr_mult": 2}}),
    nt.optim.Adam(0.01, weight_decay=1e-3),
    nt.optim.AdamW(0.01),
    nt.optim.RMSprop(0.002),
    nt.optim.RMSprop(0.002, momentum=0.5, centered=True),
]
STOP = "parts/checkpoints/iter_7.safetensors"


def build(kit, work_dir, optimizer, model=None, loader=None, **options):
    model = kit.mlp(dtype="float64", norm=True) if model is None else model
    loader = loader or nt.data.Loader(
        nt.data.ArrayDataset(*kit.data(40, "float64")), 8, shuffle=True
    )
    optimizer = optimizer(kit, model) if callable(optimizer) else optimizer
    settings = {
        "max_epochs": 4,
        "loss_fn": "mse",
        "by_epoch": False,
        "warmup_t": 10,
        "log_period": 1,
    }
    settings |= {"work_dir": work_dir, "clip_grad_norm": 1.0} | options
    trainer = nt.Trainer(model, optimizer, nt.schedules.Cosine(20), loader, **settings)
    trainer.register_hook(nt.EMAHook(0.9))
    return trainer


def begin(kit, *arguments, **options):
    trainer = build(kit, "parts", *arguments, **options)
    trainer.register_hook(stop_after(7))
    trainer.train()
    return trainer


def trained_weights(kit, trainer):
    return {n: w for n, w in kit.weights(trainer.model).items() if "running_var" not in n}


def averaged_weights(kit, trainer):
    with trainer.run_state.hooks.first(nt.EMAHook).averaged():
        return trained_weights(kit, trainer)


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_it_ends_within_a_millionth_of_the_uninterrupted_run(sides, spec, warnings_logged):
    first, second = sides.kits
    (whole := build(first, "whole", spec)).train()
    begin(first, spec)
    (finished := build(second, "parts", spec)).train()
    assert finished.start_iter == 8
    assert_close(trained_weights(second, finished), trained_weights(first, whole), 1e-6)
    assert_close(averaged_weights(second, finished), averaged_weights(first, whole), 1e-6)
    for name in ("total_loss", "lr", "grad_norm"):
        np.testing.assert_allclose(
            jsonl_points("parts")[name], jsonl_points("whole")[name], rtol=1e-6
        )
    assert ["running variance" in each for each in warnings_logged()] == [True]


def test_a_float16_model_takes_the_averages_in_float32(sides):
    first, second = sides.kits
    begun = begin(first, SPECS[0], first.mlp())
    resumed = build(second, "parts", SPECS[0], second.mlp(dtype="float16"))
    resumed.load_checkpoint(STOP)

    def averages(trainer):
        state = trainer.run_state.hooks.first(nt.EMAHook).state_dict()
        return {name: to_numpy(values) for name, values in state["averages"].items()}

    assert_same_bits(averages(resumed), averages(begun))


@pytest.mark.parametrize("way", ["map", "file made the other way"])
def test_other_names_need_a_map(sides, way):
    a, b, tokens = sides.twins(twins.lstm)
    whole_model = twins.lstm(twins.parts_of(sides.a))
    b = twins.nested(twins.parts_of(sides.b), b)
    for model in (a, b, whole_model):
        wrap_model(model).cast("float64")
    nt.parity.transfer(a, whole_model, tokens)
    weight_map = nt.parity.transfer(a, b, tokens)
    if way != "map":
        nt.parity.transfer(b, a, tokens).save(weight_map := "map.yaml")
    options = {"loader": [(tokens, tokens[:, 0])] * 5, "loss_fn": "cross_entropy"}
    (whole := build(None, "whole", SPECS[3], whole_model, **options)).train()
    begin(None, SPECS[3], a, **options)
    finished = build(None, "finished", SPECS[3], b, **options)
    with pytest.raises(
        CheckpointError, match=r"file has embed.weight.*has body.embed.weight.*weight_map="
    ):
        finished.load_checkpoint(STOP)
    finished.load_checkpoint(STOP, weight_map=weight_map)
    finished.train()
    first, second = (t.metric_storage["total_loss"].latest for t in (whole, finished))
    assert second == pytest.approx(first, rel=1e-6)


def native(name):
    def make(kit, model):
        return kit.native_sgd(model, 0.05, 0.9) if name == "sgd" else kit.native_adam(model, 0.01)

    return make


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_native_state_is_converted_with_a_notice(sides, name, warnings_logged):
    """At a constant rate the rules nearly agree, and losing the state would show."""

    def run(kit, work_dir, stop=None):
        model = kit.mlp(dtype="float64")
        parts = model, native(name)(kit, model), None, kit.batches(5, dtype="float64")
        trainer = nt.Trainer(*parts, max_epochs=3, loss_fn="mse", work_dir=work_dir)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        return kit.weights(model)

    first, second = sides.kits
    run(first, "parts", 7)
    assert_close(run(second, "parts"), run(first, "whole"), 1e-6 if name == "sgd" else 1e-4)
    assert ["update rule differs" in each for each in warnings_logged()] == [True]


def test_what_cannot_be_carried_over_is_refused_and_nothing_changes(sides):
    first, second = sides.kits
    begin(first, SPECS[2])
    trainer = build(second, "other", SPECS[0])
    before = second.weights(trainer.model)
    with pytest.raises(CheckpointError, match="state of Adam cannot become that of SGD"):
        trainer.load_checkpoint(STOP)
    wider = build(second, "other", SPECS[2], second.mlp((4, 9, 2), "float64", norm=True))
    with pytest.raises(CheckpointError, match=r"shapes differ for 0\.weight"):
        wider.load_checkpoint(STOP)
    assert_same_bits(second.weights(trainer.model), before)


@pytest.mark.needs("torch", "mxnet")
def test_a_slot_that_the_other_rule_lacks_is_not_dropped():
    import torch

    from support import kit_for

    begin(
        kit_for("torch"),
        lambda kit, model: torch.optim.Adam(model.parameters(), 0.01, amsgrad=True),
    )
    with pytest.raises(CheckpointError, match="Adam with max_exp_avg_sq cannot become"):
        build(kit_for("mxnet"), "parts", SPECS[2]).train()


def test_the_frameworks_own_loaders_go_on_with_a_notice(sides, warnings_logged):
    def loader_of(kit):
        return kit.native_loader(list(zip(*kit.data(40, "float64"), strict=True)), 8, shuffle=True)

    first, second = sides.kits
    begin(first, SPECS[0], loader=loader_of(first))
    (finished := build(second, "parts", SPECS[0], loader=loader_of(second))).train()
    assert finished.cur_iter == 19 and any(
        "loader is of another kind" in w for w in warnings_logged()
    )


def test_weights_that_only_the_twin_ties_are_refused(sides):
    a, tokens = twins.lstm(twins.parts_of(sides.a), "untied"), twins.example_for(twins.lstm)
    options = {"loader": [(tokens, tokens[:, 0])] * 5, "loss_fn": "cross_entropy"}
    begin(None, SPECS[2], a, **options)
    with pytest.raises(CheckpointError, match=r"ties embed\.weight to head\.weight"):
        build(None, "parts", SPECS[2], twins.lstm(twins.parts_of(sides.b)), **options).train()


def test_a_layer_that_is_frozen_on_one_side_is_pointed_out(sides, warnings_logged):
    first, second = (kit.mlp(dtype="float64") for kit in sides.kits)
    nt.freeze_module(first[0]), nt.freeze_module(second[2])
    begin(sides.kits[0], SPECS[2], first)
    build(sides.kits[1], "parts", SPECS[2], second).train()
    assert [text[:32] for text in warnings_logged()] == [
        "2.weight, 2.bias was trained in ",
        "0.weight, 0.bias has no optimize",
    ]


@pytest.mark.needs("torch", "mxnet")
def test_native_momentum_is_handed_over_although_the_metrics_were_replaced():
    from support import hook, kit_for

    def build(name, epochs, work_dir, *hooks):
        model = (kit := kit_for(name)).mlp(dtype="float64")
        parts = model, kit.native_sgd(model, 0.125, 0.5), None, kit.batches(dtype="float64")
        trainer = nt.Trainer(*parts, max_epochs=epochs, loss_fn="mse", work_dir=work_dir)
        trainer.register_hooks(hooks)
        trainer.train()
        return kit.weights(model)

    build("torch", 1, "parts", hook(after_epoch=lambda t: t.metric_storage.load_state_dict({})))
    assert_close(build("mxnet", 2, "parts"), build("torch", 2, "whole"), 1e-9)


@pytest.mark.needs("torch", "mxnet")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)
def test_a_trained_scale_is_not_handed_to_a_norm_that_would_ignore_it(kit, trainer_for):
    from mxnet.gluon import nn

    gluon = kit_for("mxnet")
    trainer_for(kit.sequential(kit.linear(4, 2), kit.batch_norm(2))).train()
    (unscaled := nn.BatchNorm(scale=False, in_channels=2)).initialize()
    twin = trainer_for(gluon.sequential(gluon.linear(4, 2), unscaled), work_dir="twin")
    with pytest.raises(CheckpointError, match="gamma has scale=False"):
        twin.load_checkpoint("work_dir")
