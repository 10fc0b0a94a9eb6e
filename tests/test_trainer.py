import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import DataError, UsageError
from support import (
    assert_close,
    assert_same_bits,
    checkpoint_names,
    differ,
    hook,
    rates_used,
    stop_after,
)


def test_counters_during_and_after_training(trainer_for):
    trainer, seen = trainer_for(), []
    trainer.register_hook(
        hook(after_iter=lambda t: seen.append((t.cur_iter, t.cur_epoch, t.inner_iter)))
    )
    trainer.train()
    assert seen == [(n, n // 3, n % 3) for n in range(6)]
    assert (trainer.cur_iter, trainer.cur_epoch, trainer.inner_iter) == (5, 1, 2)
    assert (trainer.max_iters, trainer.epoch_len, trainer.train_by_epoch) == (6, 3, True)
    assert set(trainer.metric_storage) == {"total_loss", "lr", "data_time", "iter_time"}
    assert checkpoint_names() == ["epoch_0.safetensors", "epoch_1.safetensors"]


def test_periods_count_iterations_under_max_iters(trainer_for):
    trainer_for(max_iters=7, checkpoint_period=3).train()
    assert checkpoint_names() == [f"iter_{n}.safetensors" for n in (2, 5, 6)]


def test_one_step_matches_numpy(kit, trainer_for):
    model = kit.linear(4, 2, "float64")
    before, [(x, y)] = kit.weights(model), kit.batches(1, dtype="float64")
    trainer = trainer_for(model, nt.optim.SGD(0.25), loader=[(x, y)], max_epochs=1)
    trainer.train()
    error = x @ before["weight"].T + before["bias"] - y
    expected = {
        "weight": before["weight"] - 0.25 * 2 * error.T @ x / error.size,
        "bias": before["bias"] - 0.25 * 2 * error.sum(0) / error.size,
    }
    assert_close(kit.weights(model), expected, 1e-14)
    assert trainer.metric_storage["total_loss"].latest == pytest.approx((error**2).mean())


@pytest.mark.parametrize("clip", ["clip_grad_norm", "clip_grad_value"])
def test_clipping_matches_numpy(kit, trainer_for, clip):
    def change(**options):
        model = kit.mlp(dtype="float64")
        before = kit.weights(model)
        trainer_for(model, nt.optim.SGD(1.0), max_iters=1, **options).train(auto_resume=False)
        return {name: before[name] - after for name, after in kit.weights(model).items()}

    gradients = change()
    norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
    if clip == "clip_grad_norm":
        expected = {name: g * 0.0625 / (norm + 1e-6) for name, g in gradients.items()}
    else:
        expected = {name: g.clip(-0.0625, 0.0625) for name, g in gradients.items()}
    assert differ(expected, gradients)
    assert_close(change(**{clip: 0.0625}), expected, 1e-12)
    assert_same_bits(change(**{clip: 1000.0}), gradients)


def test_the_model_may_return_the_loss(kit, trainer_for):
    by_function, by_keywords = kit.linear(4, 2), kit.keyword_module()
    whole_batch = kit.module(
        lambda self, batch: ((self.layer(batch["x"]) - batch["y"]) ** 2).mean(),
        layer=kit.linear(4, 2),
    )
    dicts = [{"y": y, "x": x} for x, y in kit.batches()]
    trainer_for(by_function, work_dir="a").train()
    trainer_for(whole_batch, loader=dicts, loss_fn=None, work_dir="b").train()
    trainer_for(by_keywords, loader=dicts, loss_fn=None, unpack_batch_dict=True).train()
    assert_close(kit.weights(whole_batch.layer), kit.weights(by_function), 1e-6)
    assert_close(kit.weights(by_keywords.layer), kit.weights(by_function), 1e-6)


def test_a_dict_of_losses_is_summed_and_each_is_logged(kit, trainer_for):
    def terms(output, target):
        error = output - target
        return {"square": (error**2).mean(axis=1), "absolute": error.abs().mean(), "offset": 2.0}

    def total(output, target):
        return ((output - target) ** 2).mean() + (output - target).abs().mean()

    split, whole = trainer_for(loss_fn=terms), trainer_for(loss_fn=total, work_dir="whole")
    split.train()
    whole.train()
    assert_close(kit.weights(split.model), kit.weights(whole.model), 1e-6)
    logged = {name: history.latest for name, history in split.metric_storage.items()}
    assert logged["total_loss"] == pytest.approx(logged["square"] + logged["absolute"] + 2)


def test_an_idle_head_stays_still(kit, trainer_for):
    for number, native in enumerate((False, True)):

        def forward(self, x):
            self.calls.append(None)
            return self.main(x) + self.head(x) if len(self.calls) % 2 == 0 else self.main(x)

        model = kit.module(forward, main=kit.linear(4, 2), head=kit.linear(4, 2, seed=7))
        model.calls = []
        optimizer = kit.native_sgd(model, 0.1, 0.9, 0.1) if native else nt.optim.SGD(0.1, 0.9, 0.1)
        trainer = trainer_for(model, optimizer, work_dir=str(number), clip_grad_norm=0.1)
        history = [kit.weights(model.head)]
        trainer.register_hook(
            hook(after_iter=lambda t, seen=history: seen.append(kit.weights(t.model.head)))
        )
        trainer.train()
        moved = [differ(history[n], history[n + 1]) for n in range(6)]
        assert moved == [False, True] * 3


@pytest.mark.parametrize("native", [False, True])
def test_a_deferred_layer_that_is_never_called(kit, trainer_for, native):
    def build(**options):
        layers = {"used": kit.deferred_linear(2), "spare": kit.deferred_linear(3)}
        model = kit.module(lambda self, x: self.used(x), **layers)
        optimizer = kit.native_sgd(model, 0.1, 0.9) if native else nt.optim.SGD(0.1, 0.9)
        return trainer_for(model, optimizer, clip_grad_norm=5, **options)

    trainer = build(max_epochs=8)
    trainer.train()
    losses = trainer.metric_storage["total_loss"]
    assert losses.latest < losses.global_avg
    resumed = build(max_epochs=8)
    resumed.load_checkpoint(auto_resume=True)
    assert_same_bits(kit.weights(resumed.model), kit.weights(trainer.model))


def test_an_overridden_step_is_counted_scheduled_and_resumed(kit, trainer_for):
    seen = []

    class Own(nt.Trainer):
        def train_one_iter(self):
            x, _ = self.next_batch()
            seen.append((self.cur_iter, float(kit.numpy(x)[0, 0]), self.lr))
            self.log(own_loss=x.mean())

    def build():
        return trainer_for(kind=Own, scheduler=nt.schedules.Exponential(0.5))

    first = build()
    first.register_hook(stop_after(3))
    first.train()
    build().train()
    firsts = [float(x[0, 0]) for x, _ in kit.batches()]
    assert seen == [(n, firsts[n % 3], 0.1 * 0.5 ** (n // 3)) for n in range(6)]


def test_folders_can_be_overridden(trainer_for):
    class Elsewhere(nt.Trainer):
        ckpt_dir = property(lambda self: "saved")
        tb_log_dir = property(lambda self: "board")

    trainer_for(kind=Elsewhere).train()
    assert Path("saved/epoch_1.safetensors").is_file()
    assert list(Path("board").glob("events.out.tfevents.*"))


def test_train_again_continues_in_memory(trainer_for):
    trainer = trainer_for(scheduler=nt.schedules.Exponential(0.5))
    rates = rates_used(trainer)
    trainer.register_hook(stop_after(1))
    trainer.train()
    assert len(rates) == 2
    trainer.max_epochs = 3
    trainer.train()
    assert rates == [0.1] * 3 + [0.05] * 3 + [0.025] * 3


def test_seed_decides_the_run(kit, trainer_for):
    def weights(seed):
        loader = kit.native_loader(list(zip(*kit.data(), strict=True)), 8, shuffle=True)
        trainer = trainer_for(kit.mlp(dropout=0.5), loader=loader, seed=seed)
        trainer.train(auto_resume=False)
        return kit.weights(trainer.model)

    assert_same_bits(weights(1), weights(1))
    assert differ(weights(1), weights(2))


def test_two_trainers_keep_their_own_logs(trainer_for):
    inner = trainer_for(max_iters=4, work_dir="inner")
    outer = trainer_for(max_iters=5, work_dir="outer")

    def in_a_thread(trainer):
        thread = threading.Thread(target=trainer_for(max_iters=3, work_dir="thread").train)
        thread.start()
        thread.join()

    outer.register_hook(hook(before_train=lambda t: inner.train(), after_train=in_a_thread))
    outer.train()
    for name, last in {"inner": 3, "outer": 4, "thread": 2}.items():
        lines = Path(name, "log_rank0.txt").read_text().splitlines()
        assert [f"Iter: [{last}/{last}]" in line for line in lines if "Iter:" in line] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epochs": 0}, "exactly one of max_epochs, max_iters and"),
        ({"max_epochs": 1, "max_iters": 1}, "exactly one of max_epochs, max_iters and"),
        ({"max_epochs": 1.5}, "max_epochs must be a whole number"),
        ({"loss_fn": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"warmup_mode": "fixed"}, "Did you mean 'fix'"),
        ({"device": "gpu:99"}, "sees . GPUs"),
        ({"device": "tpu"}, "device must be"),
        ({"clip_grad_norm": -1}, "clip_grad_norm must be a number of at least 0"),
        ({"max_num_checkpoints": 0}, "max_num_checkpoints"),
        ({"model": "resnet"}, "Expected a .* model, but got str"),
        ({"optimizer": "sgd"}, "or a spec from nt.optim, not str"),
        ({"scheduler": nt.schedules.Cosine}, "an instance from nt.schedules"),
        ({"loader": 5}, "iterable of batches"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(trainer_for, options, message):
    with pytest.raises(UsageError, match=message):
        trainer_for(**options)
    assert not Path("work_dir").exists()


def test_an_optimizer_of_another_model_is_refused(kit, trainer_for):
    with pytest.raises(UsageError, match="belongs to the model"):
        trainer_for(optimizer=kit.native_sgd(kit.mlp(), 0.1))


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda output, target: output, r"has shape \(8, 2\)"),
        (lambda output, target: None, "is NoneType"),
        (lambda output, target: {}, "no array to differentiate"),
        (lambda output, target: {"lr": output.mean()}, "cannot be named 'lr'"),
        (lambda output, target: output.detach().mean(), "does not depend on any trainable"),
    ],
)
def test_bad_losses_are_explained(trainer_for, loss_fn, message):
    with pytest.raises(UsageError, match=message):
        trainer_for(loss_fn=loss_fn).train()


def test_a_forgotten_loss_fn_and_a_dict_batch_are_explained(kit, trainer_for):
    with pytest.raises(UsageError, match="pass loss_fn"):
        trainer_for(loader=[x for x, _ in kit.batches()], loss_fn=None).train()
    with pytest.raises(DataError, match=r"tuple or list \(inputs, \*targets\)"):
        trainer_for(loader=[{"x": x} for x, _ in kit.batches()]).train()


def test_a_subclass_may_repeat_its_parts_but_not_swap_them(kit, trainer_for):
    class Familiar(nt.Trainer):
        def __init__(self, model, *args, **kwargs):
            self.model, self.device = model, "mine"
            super().__init__(self.model, *args, **kwargs)
            self.data_loader = args[2]

    trainer = trainer_for(kind=Familiar)
    trainer.train()
    assert trainer.device == "mine"
    with pytest.raises(UsageError, match="optimizer cannot be replaced"):
        trainer.optimizer = kit.native_sgd(trainer.model, 0.0)
    with pytest.raises(UsageError, match=r"metric_storage cannot be replaced.*in place"):
        trainer.metric_storage = nt.MetricStorage()


@pytest.mark.parametrize(
    ("loss_fn", "target", "message"),
    [
        ("cross_entropy", np.array([0, 2]), "the label 2, but the model has 2 outputs"),
        ("cross_entropy", np.array([-1, 0]), "the label -1"),
        ("cross_entropy", np.array([0.5, 1.0]), "whole numbers"),
        ("cross_entropy", np.zeros((2, 3)), r"class indices of shape \(2,\)"),
        ("mse", np.zeros(2), r"shaped like the model's output \(2, 2\)"),
    ],
)
def test_targets_that_do_not_fit_a_named_loss(trainer_for, loss_fn, target, message):
    with pytest.raises(DataError, match=message):
        trainer_for(loader=[(np.ones((2, 4)), target)], loss_fn=loss_fn).train()


@pytest.mark.parametrize("setting", [{"clip_grad_norm": 1}, {"enable_amp": True}], ids=str)
def test_an_own_step_refuses_settings_that_it_would_ignore(trainer_for, setting):
    class Own(nt.Trainer):
        def train_one_iter(self):
            self.next_batch()

    class Later(nt.Trainer):
        def train_one_iter(self):
            super().train_one_iter() if self.cur_iter else self.next_batch()

    with pytest.raises(nt.errors.UsageError, match=f"{next(iter(setting))} would have no effect"):
        trainer_for(kind=Own, **setting).train()
    trainer_for(kind=Later, **setting).train()


@pytest.mark.parametrize("max_time", [150, timedelta(seconds=150)], ids=str)
def test_max_time_ends_each_call_after_an_update(kit, trainer_for, monkeypatch, max_time):
    minutes, ends = [], []
    for module in ("run", "loop"):
        monkeypatch.setattr(f"neutral_train.engine.{module}.monotonic", lambda: 60 * len(minutes))
    for _ in range(3):
        trainer = trainer_for(max_iters=10, accumulate=2, max_time=max_time)
        trainer.register_hook(hook(before_iter=minutes.append))
        trainer.train()
        ends.append(nt.read_checkpoint("work_dir").num_iters_completed)
    (whole := trainer_for(max_iters=10, accumulate=2, work_dir="whole")).train()
    assert ends == [4, 8, 10]
    assert_same_bits(kit.weights(trainer.model), kit.weights(whole.model))


def test_a_language_models_logits_are_explained(kit, trainer_for):
    batch = np.ones((2, 5), "int64"), np.ones((2, 5), "int64")
    with pytest.raises(DataError, match=r"look like \(batch, time, vocabulary\)"):
        trainer_for(kit.embedding(4, 7), loader=[batch], loss_fn="cross_entropy").train()
