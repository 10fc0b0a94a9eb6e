"""`forward_scope`, `backward` and `update` give an own step all that the Trainer's has."""

from contextlib import nullcontext

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import NonFiniteError, UsageError
from support import assert_close, assert_same_bits, hook, stop_after


class Pieces(nt.Trainer):
    def train_one_iter(self):
        inputs, targets = self.next_batch()
        with self.forward_scope():
            loss = ((self.model(inputs) - targets) ** 2).mean()
        self.backward(loss)
        self.update(self.optimizer)


def squared_error(output, targets):
    return ((output - targets) ** 2).mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 2, "clip_grad_norm": 0.1},
        {"clip_grad_value": 0.01},
        {"enable_amp": True, "amp_dtype": "float16", "accumulate": 3},
        {"enable_amp": True, "amp_dtype": "bfloat16"},
    ],
    ids=str,
)
def test_an_own_step_of_the_pieces_equals_the_trainers_also_when_resumed(kit, trainer_for, options):
    def train(kind, *hooks):
        loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data(29)), 8, shuffle=True)
        model, settings = kit.mlp(norm=True), {"loss_fn": squared_error, **options}
        trainer = trainer_for(model, loader=loader, kind=kind, work_dir=kind.__name__, **settings)
        trainer.register_hooks(hooks)
        trainer.train()
        return kit.weights(model), trainer.metric_storage["total_loss"].global_avg

    train(Pieces, stop_after(1))
    (weights, loss), (expected, expected_loss) = train(Pieces), train(nt.Trainer)
    assert_same_bits(weights, expected)
    assert loss == expected_loss


@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_the_guard_covers_an_own_step(kit, trainer_for, on_nonfinite):
    good, *_ = kit.batches()
    model, clean = kit.mlp(norm=True), kit.mlp(norm=True)
    batches, options = [good, (good[0] * np.nan, good[1])], {"max_epochs": 1}
    trainer = trainer_for(model, loader=batches, kind=Pieces, on_nonfinite=on_nonfinite, **options)
    with pytest.raises(NonFiniteError) if on_nonfinite == "raise" else nullcontext():
        trainer.train()
    trainer_for(clean, loader=[good], loss_fn=squared_error, work_dir="clean", **options).train()
    assert_same_bits(kit.weights(model), kit.weights(clean))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_two_backward_passes_add_up(kit, trainer_for, accumulate):
    class Twice(nt.Trainer):
        def train_one_iter(self):
            inputs, targets = self.next_batch()
            for power in (2, 4):
                with self.forward_scope():
                    loss = ((self.model(inputs) - targets) ** power).mean()
                self.backward(loss)
            self.update()

    def both(output, targets):
        return ((output - targets) ** 2).mean() + ((output - targets) ** 4).mean()

    twice = trainer_for(kind=Twice, accumulate=accumulate)
    once = trainer_for(loss_fn=both, accumulate=accumulate, work_dir="once")
    twice.train()
    once.train()
    assert_close(kit.weights(twice.model), kit.weights(once.model), 1e-5)
    logged, expected = (each.metric_storage["total_loss"].global_avg for each in (twice, once))
    assert logged == pytest.approx(expected, 1e-5)


def test_a_step_may_pass_over_the_last_batch_of_a_window(kit, trainer_for):
    class Choosy(nt.Trainer):
        def train_one_iter(self):
            self.next_batch() if self.inner_iter == 2 else super().train_one_iter()

    choosy = trainer_for(kind=Choosy, accumulate=3)
    plain = trainer_for(loader=kit.batches()[:2], accumulate=2, work_dir="plain")
    choosy.train()
    plain.train()
    assert_close(kit.weights(choosy.model), kit.weights(plain.model), 1e-6)


def test_a_loss_of_ones_own_needs_only_compute_loss_and_is_part_of_the_experiment(kit, trainer_for):
    class Doubled(nt.Trainer):
        def compute_loss(self, batch):
            return 2 * squared_error(self.model(batch[0]), batch[1])

    trainer_for().train()
    doubled, faster = trainer_for(kind=Doubled, max_epochs=3), nt.optim.SGD(0.2)
    with pytest.raises(UsageError, match="another experiment"):
        doubled.train()
    doubled.train(auto_resume=False)
    (plain := trainer_for(optimizer=faster, max_epochs=3, work_dir="plain")).train()
    assert_close(kit.weights(doubled.model), kit.weights(plain.model), 1e-6)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("backward", r"but not self.update\(\)"),
        ("update", r"needs the gradients of self.backward"),
        ("backward inside", "not in it"),
        ("outside", "inside `with self.forward_scope"),
        ("backward vector", "must weigh alike"),
        ("backward foreign", "not another"),
        ("backward update backward update", "one self.update"),
    ],
)
def test_pieces_in_an_order_that_would_train_wrongly_are_refused(kit, trainer_for, calls, message):
    class Own(nt.Trainer):
        def train_one_iter(self):
            batch = self.next_batch()
            for call in calls.split():
                if call == "backward":
                    with self.forward_scope():
                        loss = self.compute_loss(batch)
                    self.backward(loss)
                elif call == "outside":
                    self.compute_loss(batch)
                elif call == "vector":
                    with self.forward_scope():
                        loss = self.model(batch[0][:3])[:, 0]
                    self.backward(loss)
                elif call == "inside":
                    with self.forward_scope():
                        self.update()
                else:
                    self.update(kit.native_sgd(self.model, 0.1) if call == "foreign" else None)

    with pytest.raises(UsageError, match=message):
        trainer_for(kind=Own, accumulate=2).train()


def test_compute_loss_in_an_evaluation_trains_nothing(kit, trainer_for):
    batch = kit.batches()[0]
    trainer = trainer_for(kit.mlp(norm=True, dropout=0.5), enable_amp=True)

    def evaluate():
        own = trainer.compute_loss([kit.array(part) for part in batch])
        return {"own": own, **nt.evaluate(trainer.model, [batch], "mse")}

    trainer.register_hook(nt.EvalHook(1, evaluate))
    trainer.train()
    scores = trainer.metric_storage
    assert scores["own"].global_avg == pytest.approx(scores["mse"].global_avg, 1e-6)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)
def test_a_forward_pass_without_the_scope_keeps_its_statistics_and_refuses_amp(kit, trainer_for):
    class Unscoped(nt.Trainer):
        def train_one_iter(self):
            inputs, targets = self.next_batch()
            self.backward(squared_error(self.model(inputs), targets))
            self.update()

    loader, model = [(np.full((8, 4), np.nan), np.ones((8, 2)))], kit.mlp(norm=True)
    trainer_for(model, loader=loader, kind=Unscoped, on_nonfinite="skip").train()
    assert_same_bits(kit.weights(model), kit.weights(kit.mlp(norm=True)))
    with pytest.raises(UsageError, match="enable_amp would have no effect"):
        trainer_for(kind=Unscoped, enable_amp=True).train()


def test_a_batch_weighs_what_next_batch_returned_whatever_the_step_takes_out(kit, trainer_for):
    weighed = []

    class Own(nt.Trainer):
        def next_batch(self):
            return dict(zip("xy", super().next_batch(), strict=True))

        def train_one_iter(self):
            batch = self.next_batch()
            with self.forward_scope():
                loss = squared_error(self.model(batch["x"]), batch.pop("y"))
            self.backward(loss)
            self.update()

    weigh = lambda batch: weighed.append(sorted(batch)) or 1  # noqa: E731
    trainer_for(kind=Own, accumulate=2, batch_weight=weigh).train()
    assert weighed == [["x", "y"]] * 6


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_resumes_exactly_from_after_update(kit, trainer_for, fails):
    def act(trainer):
        if trainer.cur_iter == 2 and not trainer.start_iter and trainer.work_dir == "parts":
            1 / 0 if fails else trainer.save_checkpoint("mine")

    def train(work_dir, path=None):
        trainer = trainer_for(scheduler=nt.schedules.Exponential(0.5), work_dir=work_dir)
        trainer.register_hooks([hook(after_update=act), nt.EMAHook(0.5)])
        trainer.train(path)
        return nt.read_checkpoint(work_dir).hooks["EMAHook"]["averages"], trainer.start_iter

    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        train("parts")
    averages, start = train("parts", None if fails else "parts/checkpoints/mine")
    assert start == 3
    assert_same_bits(averages, train("whole")[0])
