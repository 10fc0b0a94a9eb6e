"""Whatever raises, the last update is saved and a rerun goes on exactly from there."""

import random
from contextlib import suppress

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.checkpoint import resume_rule
from neutral_train.errors import NonFiniteError
from support import assert_same_bits, checkpoint_names, full_run, hook


class Planted(Exception):
    pass


class Noisy(nt.HookBase):
    """Draws and counts in every stage, and fails after its draw at one of them."""

    def __init__(self, kit, stage=None, iteration=None):
        self.calls, self.total = [], 0.0

        def run(name):
            drawn = random.random() + np.random.rand() + float(kit.uniform())
            if (name, self.trainer.cur_iter) == (stage, iteration):
                raise Planted
            self.calls.append((name, self.trainer.cur_iter))
            self.total += drawn * (kit.name == "torch")

        for name in ("before_epoch", "before_iter", "after_backward", "after_iter", "after_epoch"):
            setattr(self, name, lambda name=name: run(name))

    def state_dict(self):
        return {"calls": self.calls, "total": self.total}

    def load_state_dict(self, state):
        self.calls, self.total = state["calls"], state["total"]


@pytest.mark.parametrize(
    ("stage", "iteration", "saved"),
    [
        ("before_epoch", 5, 5),
        ("before_iter", 7, 7),
        ("before_iter", 8, 7),  # Inside a window.
        ("after_backward", 8, 7),
        ("after_iter", 7, 7),
        ("after_iter", 8, 9),
        ("after_epoch", 9, 10),
        ("after_epoch", 14, 15),
    ],
)
def test_a_hook_that_raises(kit, warnings_logged, stage, iteration, saved):
    def build(work_dir, *failure):
        trainer = full_run.build(kit, work_dir, "native", checkpoint_period=0)
        trainer.register_hook(noisy := Noisy(kit, *failure))
        return trainer, noisy

    whole, expected = build("whole")
    whole.train()
    with pytest.raises(Planted):
        build("parts", stage, iteration)[0].train()
    resumed, noisy = build("parts")
    nt.set_random_seed()
    resumed.train()
    assert (resumed.start_iter, noisy.state_dict()) == (saved, expected.state_dict())
    full_run.assert_same_outcome("parts", "whole")
    assert [text for text in warnings_logged() if "not faster" not in text] == []


class Flaky(full_run.Augmented):
    armed = False

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if Flaky.armed:
            Flaky.armed = False
            raise Planted
        return sample


@pytest.mark.parametrize("kind", ["neutral", "native"])
@pytest.mark.parametrize("limit", [{}, {"max_iters": 14}], ids=str)
@pytest.mark.parametrize("iteration", [5, 6, 8])
@pytest.mark.parametrize("anew", [False, True])
def test_a_loader_that_raises(kit, kind, limit, iteration, anew):
    def build(work_dir):
        make = nt.data.Loader if kind == "neutral" else kit.native_loader
        loader = make(Flaky(kit), 4, shuffle=True)
        return full_run.build(kit, work_dir, loader, checkpoint_period=0, **limit)

    def arm(trainer):
        Flaky.armed = trainer.cur_iter == iteration and not trainer.start_iter

    build("whole").train()
    trainer = build("parts")
    trainer.register_hook(hook(before_iter=arm))
    with pytest.raises(Planted):
        trainer.train()
    assert trainer.cur_iter == iteration
    trainer = build("parts") if anew else trainer
    trainer.train()
    assert iteration - 1 <= trainer.start_iter <= iteration
    full_run.assert_same_outcome("parts", "whole", "iter_13" if limit else "epoch_2")


def test_an_evaluation_that_raises_after_drawing(kit, trainer_for):
    def build(work_dir, fails=False):
        nt.set_random_seed(0)
        loader = kit.native_loader(full_run.Augmented(kit), 8, shuffle=True)
        trainer = trainer_for(kit.mlp(dropout=0.5), loader=loader, work_dir=work_dir)
        score = lambda: nt.evaluate(trainer.model, loader, "mse") | {"x": 1 / (not fails)}  # noqa: E731
        trainer.register_hook(nt.EvalHook(1, score))
        return trainer

    whole = build("whole")
    whole.train()
    with pytest.raises(ZeroDivisionError):
        build("parts", fails=True).train()
    assert checkpoint_names("parts") == ["epoch_0.safetensors"]
    resumed = build("parts")
    resumed.train()
    assert_same_bits(kit.weights(resumed.model), kit.weights(whole.model))
    assert resumed.metric_storage["mse"].global_sum == whole.metric_storage["mse"].global_sum


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("after", [2, 3])
def test_a_stream_that_raises_when_it_is_only_asked_whether_it_has_more(
    kit, trainer_for, sized, after
):
    class Stream:
        def __init__(self, after=None):
            self.after = after

        def __iter__(self):
            yield from kit.batches(4 - sized)[: self.after]
            if self.after:
                raise Planted

    if sized:
        Stream.__len__ = lambda self: 3
    with pytest.raises(Planted):
        trainer_for(loader=Stream(after)).train()
    resumed, whole = trainer_for(loader=Stream()), trainer_for(loader=Stream(), work_dir="whole")
    resumed.train()
    whole.train()
    assert resumed.start_iter == after
    assert_same_bits(kit.weights(resumed.model), kit.weights(whole.model))


def test_a_bad_batch_costs_no_update_and_no_older_file(kit, trainer_for):
    batches = kit.batches(6)
    batches[4][0][:] = np.nan
    options = {"max_iters": 6, "checkpoint_period": 3, "max_num_checkpoints": 1}
    with pytest.raises(NonFiniteError):
        trainer_for(loader=batches, **options).train()
    assert checkpoint_names() == ["iter_2.safetensors", "iter_3.safetensors"]
    resumed = trainer_for(loader=batches, on_nonfinite="skip", **options)
    resumed.train()
    assert resumed.start_iter == 4


def test_weights_that_are_not_finite_or_half_updated_are_not_saved(kit, trainer_for):
    def spoil(trainer):
        if trainer.cur_iter == 4:
            nt.set_value(nt.get_trainable_parameters(trainer.model)[0], np.nan)

    class Own(nt.Trainer):
        def train_one_iter(self):
            self.next_batch()
            self.log(x=1 / (self.cur_iter != 4))

    spoilt = trainer_for()
    spoilt.register_hook(hook(before_iter=spoil))
    with pytest.raises(NonFiniteError):
        spoilt.train()
    with pytest.raises(ZeroDivisionError):
        trainer_for(kind=Own, work_dir="own").train()
    assert checkpoint_names() == checkpoint_names("own") == ["epoch_0.safetensors"]


def test_a_run_by_iterations_saves_by_the_clock(trainer_for, monkeypatch):
    trainer = trainer_for(max_iters=10)
    four_minutes_each = lambda: 1 + 240.0 * trainer.cur_iter  # noqa: E731
    monkeypatch.setattr("neutral_train.hooks.checkpoint_hook.monotonic", four_minutes_each)
    trainer.train()
    assert checkpoint_names() == [f"iter_{n}.safetensors" for n in (3, 6, 9)]


@pytest.mark.parametrize("stop", [1, 3, 6])
def test_what_a_hook_froze_or_thawed_stays_so(kit, trainer_for, stop):
    def switch(trainer):
        if trainer.cur_iter == 1:
            nt.freeze_module(trainer.model[1])
            nt.unfreeze_module(trainer.model[0])
        if trainer.cur_iter == 5:
            nt.freeze_module(trainer.model[3])

    def train(work_dir, epochs=3, stop=None):
        model = kit.mlp(norm=True)
        nt.freeze_module(model[0])
        trainer = trainer_for(model, max_epochs=epochs, work_dir=work_dir)
        stopper = lambda t: t.cur_iter == stop and t.request_stop()  # noqa: E731
        trainer.register_hooks([hook(after_iter=switch), hook(after_iter=stopper)])
        trainer.train()
        return kit.weights(model)

    train("parts", stop=stop)
    train("parts", stop=7)  # A resumed run passes on what it was handed.
    assert_same_bits(train("parts"), train("whole"))


def test_what_a_hook_freezes_before_a_failure_is_frozen_only_once(kit, trainer_for):
    def freeze_the_next(trainer):
        layers = trainer.model[0], trainer.model[2]
        if trainer.cur_epoch:
            frozen = {key for key, on in trainer.run_state.model.training_flags().items() if on}
            nt.freeze_module(layers["frozen 0.weight" in frozen])

    def fail(trainer):
        if trainer.cur_iter == 3:
            raise Planted

    def train(work_dir, *hooks):
        model = kit.mlp()
        trainer = trainer_for(model, work_dir=work_dir, checkpoint_period=0)
        trainer.register_hooks([hook(before_epoch=freeze_the_next), *hooks])
        trainer.train()
        return kit.weights(model)

    with pytest.raises(Planted):
        train("parts", hook(before_iter=fail))
    assert_same_bits(train("parts"), train("whole"))


class WithALargeState:
    def __init__(self, batches, fails_at=None):
        self.batches, self.fails_at, self.position, self.num_states = batches, fails_at, 0, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while self.position < len(self):
            self.position += 1
            if self.position == self.fails_at:
                raise Planted
            yield self.batches[self.position - 1]
        self.position = 0

    def state_dict(self):
        self.num_states += 1
        return {"position": self.position, "order": list(range(100_000))}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_loaders_large_state_is_not_copied_for_each_update(kit, trainer_for):
    def train(loader, work_dir):
        trainer_for(model := kit.mlp(), loader=loader, max_epochs=1, work_dir=work_dir).train()
        return kit.weights(model)

    with pytest.raises(Planted):
        train(failing := WithALargeState(kit.batches(40), fails_at=30), "parts")
    assert failing.num_states < 15
    resumed, whole = (train(WithALargeState(kit.batches(40)), name) for name in ("parts", "whole"))
    assert_same_bits(resumed, whole)


def test_a_hook_that_failed_at_the_very_end_is_called_once_more_only(trainer_for):
    calls = []

    def upload(trainer):
        calls.append(trainer.cur_epoch)
        if calls == [0, 1]:
            raise Planted

    for _ in range(3):
        resume_rule._trained_here.clear()  # As in a new process.
        trainer = trainer_for()
        trainer.register_hook(hook(after_epoch=upload))
        with suppress(Planted):
            trainer.train()
    assert calls == [0, 1, 1]
