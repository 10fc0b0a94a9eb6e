import os
import random

import numpy as np
import pytest

import neutral_train as nt
from support import assert_same_bits, differ, full_run, hook, kit_for, stop_after
from support.warm import run_warm


def resume(trainer, **options):
    """Leave nothing of the stopped run in the generators, as in a new process."""
    nt.set_random_seed()
    trainer.train(**options)
    return trainer


@pytest.mark.parametrize(
    "variant",
    [
        {"loader": "neutral"},
        {"loader": "workers", "seed": 5},
        {"loader": "native", "native": True},
    ],
    ids=lambda variant: variant["loader"],
)
def test_stopping_at_every_update_gives_the_uninterrupted_bits(kit, warnings_logged, variant):
    whole = full_run.build(kit, "whole", **variant)
    whole.train()
    assert 0 < whole.metric_storage["skipped_updates"].latest < 5  # The loss scale is at work.
    for stop in full_run.UPDATES[:-1]:
        first = full_run.build(kit, f"at{stop}", **variant)
        first.register_hook(stop_after(stop))
        first.train()
        second = resume(full_run.build(kit, f"at{stop}", **variant))
        assert second.start_iter == stop + 1
        full_run.assert_same_outcome(f"at{stop}", "whole")
    assert [text for text in warnings_logged() if "not faster" not in text] == []


def test_the_comparison_notices_lost_random_state(kit):
    full_run.build(kit, "whole").train()
    first = full_run.build(kit, "parts")
    first.register_hook(stop_after(8))
    first.train()
    second = full_run.build(kit, "parts")
    second.model[0].register_forward_pre_hook(lambda *_: nt.set_random_seed(0) or None)
    second.train()
    with pytest.raises(AssertionError):
        full_run.assert_same_outcome("parts", "whole")


@pytest.mark.parametrize("loader", ["neutral", "native"])
def test_a_stop_in_the_second_epoch_resumes_in_a_new_process(kit, loader):
    script = """
        import sys, neutral_train as nt, support
        from support import full_run
        trainer = full_run.build(support.kit_for(sys.argv[1]), "parts", sys.argv[2])
        nt.set_random_seed()
        trainer.train()
    """
    full_run.build(kit, "whole", loader).train()
    first = full_run.build(kit, "parts", loader)
    first.register_hook(stop_after(6))
    first.train()
    assert "at iteration 7" in run_warm(script, kit.name, loader)[0]
    full_run.assert_same_outcome("parts", "whole")


def test_a_run_by_iterations_stopped_again_and_again(kit):
    options = {"loader": "native", "max_iters": 14, "checkpoint_period": 5}
    full_run.build(kit, "whole", **options).train()
    for stop in range(1, 14, 2):
        trainer = full_run.build(kit, "parts", **options)
        trainer.register_hook(stop_after(stop))
        resume(trainer) if stop > 1 else trainer.train()
    full_run.assert_same_outcome("parts", "whole", last="iter_13")


def check_every_stop(kit, build, stops):
    def start(work_dir):
        nt.set_random_seed(0)
        return build(work_dir)

    whole = start("whole")
    whole.train()
    for stop in stops:
        first = start(str(stop))
        first.register_hook(stop_after(stop))
        first.train()
        assert differ(kit.weights(first.model), kit.weights(whole.model))
        assert_same_bits(kit.weights(resume(start(str(stop))).model), kit.weights(whole.model))


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_iters": 9}])
def test_a_random_stream_with_no_length(kit, trainer_for, warnings_logged, limit):
    class Stream:
        def __iter__(self):
            for x, y in random.sample(kit.batches(), 3):
                yield x + np.float32(kit.uniform()), y

    def build(work_dir):
        options = {"scheduler": nt.schedules.Exponential(0.5), "work_dir": work_dir, **limit}
        return trainer_for(kit.mlp(dropout=0.5), loader=Stream(), **options)

    check_every_stop(kit, build, range(8))
    assert sum("Stream has no state_dict" in text for text in warnings_logged()) == 8


@pytest.mark.parametrize("sized", [True, False])
def test_a_loaders_own_state_is_used(kit, trainer_for, warnings_logged, sized):
    class Private:
        """Has a generator and a position that nothing else can reach."""

        def __init__(self):
            self.generator, self.position = np.random.RandomState(0), 0

        def __iter__(self):
            while self.position < 3:
                self.position += 1
                yield self.generator.randn(8, 4), self.generator.randn(8, 2)
            self.position = 0

        def state_dict(self):
            return {"generator": self.generator.get_state(), "position": self.position}

        def load_state_dict(self, state):
            self.generator.set_state(state["generator"])
            self.position = state["position"]

    if sized:
        Private.__len__ = lambda self: 3
    check_every_stop(
        kit, lambda w: trainer_for(loader=Private(), work_dir=w, max_epochs=3), range(8)
    )
    assert warnings_logged() == []


def test_random_numbers_that_are_drawn_only_late_or_by_hand(kit, trainer_for):
    def build(work_dir):
        def noisy(self, x):
            return self.layer(x) * (float(kit.uniform()) if trainer.cur_iter >= 3 else 1)

        trainer = trainer_for(kit.module(noisy, layer=kit.linear(4, 2)), work_dir=work_dir)
        return trainer

    check_every_stop(kit, build, range(5))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)
@pytest.mark.parametrize("option", ["generator", "num_workers"])
def test_pytorchs_loader_with_its_own_generator_or_workers(kit, trainer_for, option):
    import torch

    def build(work_dir):
        value = torch.Generator().manual_seed(3) if option == "generator" else 2
        loader = kit.native_loader(full_run.Augmented(kit), 8, shuffle=True, **{option: value})
        return trainer_for(kit.mlp(dropout=0.5), loader=loader, work_dir=work_dir, max_epochs=3)

    check_every_stop(kit, build, [1, 2, 4])


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)
def test_fused_state_of_a_channels_last_model(kit, trainer_for):
    import torch

    def build(work_dir):
        model = kit.conv(3, 4).to(memory_format=torch.channels_last)
        batch = np.random.randn(2, 3, 5, 5), np.random.randn(2, 4, 3, 3)
        return trainer_for(model, nt.optim.Adam(), loader=[batch] * 2, work_dir=work_dir)

    check_every_stop(kit, build, [1])


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("kit", ["mxnet"], indirect=True)
@pytest.mark.parametrize("rule", ["sgd", "nag", "nadam", "rmsprop", "adagrad", "adadelta", "ftml"])
def test_gluons_own_optimizers_and_transforms_with_deferred_hybridized_layers(
    kit, trainer_for, rule
):
    from mxnet import gluon

    def build(work_dir):
        net = kit.sequential(gluon.nn.Conv2D(2, 1), kit.dropout(0.5), gluon.nn.Dense(2))
        net.initialize()
        settings = {"momentum": 0.9} if rule in ("sgd", "nag") else {}
        optimizer = gluon.Trainer(net.collect_params(), rule, {"learning_rate": 0.01, **settings})
        images = kit.array(np.random.rand(12, 3, 4, 3).astype("float32"))
        dataset = gluon.data.ArrayDataset(images, kit.data(12)[1])
        flip = gluon.data.vision.transforms.RandomFlipLeftRight()
        loader = kit.native_loader(dataset.transform_first(flip), 4, shuffle=True)
        return trainer_for(net, optimizer, loader=loader, work_dir=work_dir, compile=True)

    check_every_stop(kit, build, [0, 2, 4])


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("hybridize", [False, True])
def test_mxnet_is_seeded_only_for_steps_that_draw(monkeypatch, hybridize):
    kit = kit_for("mxnet")
    from neutral_train_mxnet import lazy_seed

    seeds, seed_now = [], lazy_seed._seed_now
    monkeypatch.setattr(lazy_seed, "_seed_now", lambda seed: seeds.append(seed) or seed_now(seed))
    for dropout in (0.0, 0.5):
        loader = nt.data.Loader(full_run.Augmented(kit), 8)
        parts = kit.mlp(dropout=dropout), nt.optim.SGD(0.1), None, loader
        nt.Trainer(*parts, max_epochs=2, loss_fn="mse", compile=hybridize).train(auto_resume=False)
        assert len(seeds) == len(set(seeds)) == (5 if dropout else 0)
    assert lazy_seed.waiting() is None


def test_workers_that_cannot_be_replayed_get_one_warning(kit, trainer_for, warnings_logged):
    extra = {"persistent_workers": True} if kit.name == "torch" else {"thread_pool": True}
    for stop in (0, None):
        loader = kit.native_loader(full_run.Augmented(kit), 8, num_workers=1, **extra)
        trainer = trainer_for(loader=loader)
        trainer.register_hook(stop_after(stop))
        trainer.train()
    [warning] = warnings_logged()
    assert "may not be exact" in warning
    assert "workers" in warning


def test_resuming_at_step_10000_loads_no_old_sample(kit, trainer_for, monkeypatch, capsys):
    loaded = []

    class Counted:
        def __len__(self):
            return 10_002

        def __getitem__(self, index):
            loaded.append(index)
            return np.zeros(4, "float32"), np.zeros(2, "float32")

    class OnlyFetches(nt.Trainer):
        def train_one_iter(self):
            self.run_state.stream.next_batch()

    monkeypatch.setattr("neutral_train.engine.passes._SECONDS_BETWEEN_REPORTS", 0.05)
    for name, make in {"ours": nt.data.Loader, "native": kit.native_loader}.items():
        for limit in (10_000, 10_002):
            loaded.clear()
            options = {
                "max_iters": limit,
                "checkpoint_period": 0,
                "log_period": 0,
                "work_dir": name,
            }
            trainer_for(kind=OnlyFetches, loader=make(Counted(), 1), **options).train()
        assert len(read_for_the_record := loaded[:64]) == 2 * len(set(read_for_the_record))
        assert loaded[64:] == ([10_000, 10_001] if name == "ours" else list(range(10_002)))
        assert ("of 10000 batches" in capsys.readouterr().out) == (name == "native")


class Diary(nt.HookBase):
    """Remembers every stage that it has seen, across resumes."""

    def __init__(self, priority=5):
        self.priority, self.entries = priority, []
        for stage in ("before_epoch", "before_iter", "after_iter", "after_epoch"):
            setattr(self, stage, lambda s=stage: self.entries.append((s, self.trainer.cur_iter)))

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


@pytest.mark.parametrize("stage", ["after_iter", "after_epoch", "periodic", "failure"])
def test_no_step_or_hook_is_repeated_or_lost_around_an_epochs_end(kit, trainer_for, stage):
    def build(work_dir, saver=None):
        trainer = trainer_for(scheduler=nt.schedules.Exponential(0.5), work_dir=work_dir)
        diaries = [Diary(1), Diary(10)]
        trainer.register_hooks([*diaries, saver or hook(1)])
        return trainer, diaries

    def save(trainer):
        if trainer.cur_iter == 2:
            trainer.save_checkpoint("mine")

    whole, expected = build("whole")
    whole.train()
    if stage == "failure":
        failing = hook(1, after_epoch=lambda t: 1 / 0, on_exception=lambda t, error: save(t))
        with pytest.raises(ZeroDivisionError):
            build("parts", failing)[0].train()
    else:
        build("parts", None if stage == "periodic" else hook(1, **{stage: save}))[0].train()
    name = "epoch_0.safetensors" if stage == "periodic" else "mine"
    for path in (f"parts/checkpoints/{name}", "resumed/checkpoints/epoch_1.safetensors"):
        resumed, diaries = build("resumed")
        resumed.train(path)  # The second of these is a finished run.
        assert [diary.entries for diary in diaries] == [diary.entries for diary in expected]
        assert_same_bits(kit.weights(resumed.model), kit.weights(whole.model))
        assert (resumed.cur_iter, resumed.lr) == (5, whole.lr)
    assert "epoch_1.safetensors" in os.listdir("resumed/checkpoints")
