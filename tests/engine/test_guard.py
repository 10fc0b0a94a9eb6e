import numpy as np
import pytest
from safetensors.numpy import load_file

import neutral_train as nt
from support import assert_same_bits, checkpoint_names, hook, rates_used


def poisoned(batch):
    x = batch[0].copy()
    x[0, 0] = np.nan
    return x, batch[1]


def nan_term(kit):
    def loss_fn(output, target):
        return {"fit": ((output - target) ** 2).mean(), "odd": (target * 0).mean()}

    x, y = kit.batches()[0]
    return kit.mlp(norm=True), (x, y * np.inf), loss_fn, "the loss term 'odd' is nan"


def nan_gradient(kit):
    def loss_fn(output, target):  # The root has an infinite slope at 0.
        return ((output * target) ** 2).sum().sqrt()

    x, y = kit.batches()[0]
    return kit.mlp(norm=True), (x, y * 0), loss_fn, r"the gradient of 0\.weight"


def nan_before_relu(kit):
    model = kit.sequential(kit.linear(4, 8), kit.relu(), kit.batch_norm(8), kit.linear(8, 2))
    message = r"the gradient of 0\.weight" if kit.name == "mxnet" else "total_loss is nan"
    return model, poisoned(kit.batches()[0]), "mse", message


FAULTS = [nan_term, nan_gradient, nan_before_relu]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_raise_names_the_cause_and_poisons_nothing(kit, trainer_for, fault, accumulate):
    model, bad, loss_fn, message = fault(kit)
    options = {"loss_fn": loss_fn, "accumulate": accumulate}
    trainer = trainer_for(model, loader=[*kit.batches(2), bad, bad], max_iters=4, **options)
    trainer.register_hook(hook(on_exception=lambda t, error: t.save_checkpoint("rescued")))
    with pytest.raises(FloatingPointError, match=f"At iteration [23], .*{message}"):
        trainer.train()
    clean = trainer_for(fault(kit)[0], loader=kit.batches(2), max_iters=2, work_dir="ok", **options)
    clean.train()
    assert_same_bits(kit.weights(model), kit.weights(clean.model))
    assert checkpoint_names()[-2:] == ["iter_1.safetensors", "rescued"]
    assert all(np.isfinite(a).all() for a in load_file("work_dir/checkpoints/rescued").values())


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("native", [False, True])
def test_skip_leaves_weights_optimizer_and_statistics(
    kit, trainer_for, warnings_logged, fault, native
):
    def train(with_bad):
        model, bad, loss_fn, _ = fault(kit)
        first, second = kit.batches(2)
        batches = [bad, first, bad, second] if with_bad else [first, second]
        optimizer = kit.native_adam(model, 0.1) if native else nt.optim.Adam(0.1)
        options = {"loss_fn": loss_fn, "on_nonfinite": "skip", "max_epochs": 1}
        trainer = trainer_for(model, optimizer, loader=batches, **options)
        trainer.train(auto_resume=False)
        return trainer

    skipping, clean = train(True), train(False)
    assert_same_bits(kit.weights(skipping.model), kit.weights(clean.model))
    assert skipping.metric_storage["skipped_updates"].latest == 2
    assert np.isfinite(skipping.metric_storage["total_loss"].global_avg)
    assert [text.split(",")[0] for text in warnings_logged()] == [
        "At iteration 0",
        "At iteration 2",
    ]


def test_one_bad_batch_drops_its_whole_window(kit, trainer_for):
    good = kit.batches(4)
    options = {"accumulate": 2, "on_nonfinite": "skip", "max_epochs": 1}
    skipping = trainer_for(kit.mlp(norm=True), loader=[poisoned(good[0]), *good[1:]], **options)
    clean = trainer_for(kit.mlp(norm=True), loader=good[2:], work_dir="clean", **options)
    skipping.train()
    clean.train()
    assert_same_bits(kit.weights(skipping.model), kit.weights(clean.model))


def test_statistics_that_a_bad_first_batch_creates_start_afresh(kit, trainer_for):
    model = kit.sequential(kit.linear(4, 2), kit.deferred_batch_norm())
    options = {"on_nonfinite": "skip", "max_epochs": 1}
    trainer_for(model, loader=[poisoned(kit.batches()[0])], **options).train()
    weights = kit.weights(model)
    assert (weights["1.running_mean"].tolist(), weights["1.running_var"].tolist()) == (
        [0, 0],
        [1, 1],
    )


def test_a_nan_weight_is_caught_behind_a_relu(kit, trainer_for):
    model = kit.sequential(kit.linear(4, 8), kit.relu(), kit.linear(8, 2))
    nt.set_value(model[0].bias, np.nan)
    with pytest.raises(FloatingPointError, match=r"0\.bias is not finite|total_loss is nan"):
        trainer_for(model).train()


def test_skipping_stops_after_25_in_a_row(kit, trainer_for, warnings_logged):
    good, bad = kit.batches()[0], poisoned(kit.batches()[0])
    options = {"on_nonfinite": "skip", "max_epochs": 1}
    trainer = trainer_for(loader=[bad] * 24 + [good] + [bad] * 100, **options)
    with pytest.raises(
        FloatingPointError, match=r"At iteration 49, .* 25 skipped updates in a row"
    ):
        trainer.train()
    assert len(warnings_logged()) == 10


def test_a_skipped_update_still_advances_the_schedule(kit, trainer_for):
    good = kit.batches()[0]
    options = {"on_nonfinite": "skip", "max_epochs": 1, "by_epoch": False}
    batches = [good, poisoned(good), good]
    trainer = trainer_for(scheduler=nt.schedules.Exponential(0.5), loader=batches, **options)
    rates = rates_used(trainer)
    trainer.train()
    assert rates == [0.1, 0.05, 0.025]


@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_one_host_read_per_step(kit, trainer_for, monkeypatch, policy):
    reads = []
    array_type = type(kit.array(np.ones(1)))
    # Take a GPU's path. On the host a read is no transfer, and several may be quicker than one.
    monkeypatch.setattr(array_type, "is_cpu", False, raising=False)
    for name in ("asnumpy", "item", "tolist", "numpy", "__float__", "__bool__"):
        if original := getattr(array_type, name, None):

            def counted(array, *args, original=original, **kwargs):
                if "uint8" not in str(array.dtype):  # That is the host generator's state.
                    reads.append(array)
                return original(array, *args, **kwargs)

            monkeypatch.setattr(array_type, name, counted)
    batches = [(x, y.argmax(1)) for x, y in kit.batches(6)]
    if policy == "skip":
        batches[2] = poisoned(batches[2])
    options = {"accumulate": 2, "clip_grad_norm": 0.01, "enable_amp": True, "amp_dtype": "float16"}
    options |= {"on_nonfinite": policy, "loss_fn": "cross_entropy", "max_epochs": 1}
    trainer, counts = trainer_for(kit.mlp(norm=True), loader=batches, **options), []
    trainer.register_hook(
        hook(before_iter=lambda t: reads.clear(), after_iter=lambda t: counts.append(len(reads)))
    )
    trainer.train()
    assert counts == [1] * 6


def test_after_backward_sees_unclipped_gradients_and_may_change_them(kit, trainer_for):
    def double(trainer):
        bias = kit.gradients(trainer.model)["bias"]
        seen.append(kit.numpy(bias).tolist())
        nt.set_value(bias, [-3.0, 4.0])

    seen, model = [], kit.linear(4, 2)
    before = kit.weights(model)["bias"]
    options = {"clip_grad_norm": 0.5, "max_iters": 1, "loss_fn": lambda output: output.sum(axis=1)}
    trainer = trainer_for(model, nt.optim.SGD(1.0), loader=[(np.zeros((8, 4)),)], **options)
    trainer.register_hook(hook(after_backward=double))
    trainer.train()
    assert seen == [[1, 1]]
    np.testing.assert_allclose(before - kit.weights(model)["bias"], [-0.3, 0.4], rtol=1e-5)
