"""An update that is read late ends as one that is read at once. The CPU stands in for a GPU."""

import os
import signal
from contextlib import suppress

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.engine.update import Updater
from neutral_train.errors import NonFiniteError, TrainingInterrupted
from support import assert_same_bits, checkpoint_names, hook, jsonl_points

SPECS = [nt.optim.SGD(0.1, 0.9, weight_decay=0.01), nt.optim.SGD(0.1), nt.optim.AdamW(0.05)]
OPTIONS = [{}, {"accumulate": 3}, {"clip_grad_norm": 0.1}, {"clip_grad_value": 0.01}]


@pytest.fixture(autouse=True)
def lags(kit, monkeypatch):
    """For each update that was left unread: how many iterations later it was read."""
    if kit.name == "torch":
        monkeypatch.setattr("neutral_train_torch.transfers.DEVICE_TYPES", ("cpu",))
    found, read = [], Updater.read_late

    def noted(self):
        if self._unread is not None and self._unread.reading is None:
            found.append(self._state.progress.cur_iter - self._unread.window.turns[-1].iteration)
        read(self)

    monkeypatch.setattr(Updater, "read_late", noted)
    return found


def build(kit, is_late, spec=SPECS[0], bad=(), hooks=(), batches=None, **options):
    batches = batches or kit.batches(15)
    for number in bad:
        batches[number][0][0, 0] = np.nan
    options = {"max_epochs": 1, "loss_fn": "mse", "seed": 0, "log_period": 12} | options
    model, schedule = kit.mlp(norm=True, dropout=0.2), nt.schedules.Cosine(20)
    work_dir = "late" if is_late else "at_once"
    trainer = nt.Trainer(
        model, spec, schedule, batches, work_dir=work_dir, by_epoch=False, **options
    )
    trainer.register_hooks(hooks)
    if not is_late:
        trainer.run_state.optimizers[0].may_step_unread = lambda: False
    return trainer


def outcome(kit, trainer):
    state = trainer.run_state
    slots = state.optimizers[0].state()["parameters"]
    arrays = {
        f"{name} {key}": np.asarray(value if isinstance(value, int) else kit.numpy(value))
        for name, own in slots.items()
        for key, value in own.items()
    }
    counts = np.array([*state.progress.counts(), *state.progress.position, trainer.lr])
    losses = trainer.metric_storage.get("total_loss")
    arrays["losses"] = np.array(losses.state_dict()["window"] if losses else [])
    return kit.weights(trainer.model) | arrays | {"counts": counts}


def without_times(points):
    return {name: each for name, each in points.items() if not name.endswith("_time")}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("spec", SPECS, ids=["momentum", "sgd", "adamw"])
def test_a_good_run_has_the_same_bits_and_logs(kit, lags, spec, options):
    late, at_once = (build(kit, each, spec, **options) for each in (True, False))
    late.train()
    assert any(lags) == (kit.name == "torch" or "clip_grad_norm" not in options)
    at_once.train()
    assert_same_bits(outcome(kit, late), outcome(kit, at_once))
    assert without_times(jsonl_points("late")) == without_times(jsonl_points("at_once"))
    for name in ("total_loss", "grad_norm")[: 1 + ("clip_grad_norm" in options)]:
        assert late.metric_storage[name].state_dict() == at_once.metric_storage[name].state_dict()


@pytest.mark.parametrize("bad", [0, 4, 5, 10, 11, 14])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_bad_batch_gives_the_same_error_state_and_file(kit, bad, accumulate):
    found = []
    for is_late in (True, False):
        trainer = build(kit, is_late, SPECS[2], [bad], accumulate=accumulate)
        with pytest.raises(
            NonFiniteError, match=f"(?s)At iteration {bad},.*batch.0. has 1 NaN"
        ) as e:
            trainer.train()
        message = str(e.value).replace(trainer.work_dir, "")
        found.append(
            (
                outcome(kit, trainer),
                message,
                bad >= accumulate and checkpoint_names(trainer.work_dir),
            )
        )
    assert_same_bits(found[0][0], found[1][0])
    assert found[0][1:] == found[1][1:]


def test_a_run_that_is_mended_after_a_late_error_ends_as_a_clean_one(kit, lags):
    batches = kit.batches(15)
    with pytest.raises(NonFiniteError):
        (trainer := build(kit, True, bad=[6], batches=batches)).train()
    assert lags[-1] == 1
    batches[6][0][...] = kit.batches(15)[6][0]
    (trainer := build(kit, True, batches=batches)).train("late")
    (clean := build(kit, False)).train()
    assert trainer.start_iter == 6
    assert_same_bits(outcome(kit, trainer), outcome(kit, clean))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_skipped_updates(kit, accumulate):
    options = {"bad": [0, 3, 4, 11], "on_nonfinite": "skip", "accumulate": accumulate}
    late, at_once = (build(kit, each, SPECS[2], **options) for each in (True, False))
    late.train(), at_once.train()
    assert_same_bits(outcome(kit, late), outcome(kit, at_once))
    assert without_times(jsonl_points("late")) == without_times(jsonl_points("at_once"))
    assert late.metric_storage["skipped_updates"].latest == 4


def test_a_bad_loss_with_good_gradients_is_not_applied(kit):
    def step(model, batch):
        return (model(batch[0]) ** 2).mean() + batch[1].mean()

    found = []
    for is_late in (True, False):
        (batches := kit.batches(15))[5][1][0, 0] = np.inf
        trainer = build(kit, is_late, batches=batches, loss_fn=None, step_fn=step)
        with pytest.raises(NonFiniteError, match="At iteration 5, "):
            trainer.train()
        found.append(outcome(kit, trainer))
    assert_same_bits(*found)


def test_a_batch_without_labels_is_skipped(kit):
    def run(is_late):
        batches = [
            (x, np.full(8, -100 if n == 5 else n % 2)) for n, (x, _) in enumerate(kit.batches(9))
        ]
        (trainer := build(kit, is_late, batches=batches, loss_fn="cross_entropy")).train()
        assert trainer.metric_storage["skipped_updates"].latest == 1
        return outcome(kit, trainer)

    assert_same_bits(run(True), run(False))


@pytest.mark.parametrize("reader", ["hook", "subclass", "loss"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_code_that_reads_a_metric_gets_the_true_value(kit, reader, accumulate):
    def run(is_late):
        seen = []

        def read(*_):
            seen.append(trainer.cur_iter and trainer.metric_storage["total_loss"].latest)

        def loss(outputs, targets):
            read() if reader == "loss" else None
            return ((outputs - targets) ** 2).mean()

        def after_iter(self):
            seen.append(self.metric_storage["total_loss"].latest)

        base = nt.DistributedHook if reader == "subclass" else nt.HookBase
        hooks = [type("Reader", (base,), {"after_iter": after_iter})()] * (reader != "loss")
        trainer = build(kit, is_late, hooks=hooks, loss_fn=loss, accumulate=accumulate)
        trainer.train()
        return seen

    assert len(set(late := run(True))) == 15 and late == run(False)


def test_a_hook_can_say_when_it_watches(kit, lags):
    class Sometimes(nt.HookBase):
        def watches(self, progress):
            return progress.cur_iter == 7

        def after_iter(self):
            if self.trainer.cur_iter == 7:
                seen.append(self.metric_storage.latest_iter["total_loss"])

    seen = []
    build(kit, True, hooks=[Sometimes()]).train()
    assert seen == [7] and lags.count(1) >= 9


@pytest.mark.parametrize("trouble", ["signal", "loader"])
def test_a_stop_or_a_failure_right_after_a_bad_update_does_not_hide_it(kit, trouble):
    class Batches(list):
        def __iter__(self):
            for number, batch in enumerate(super().__iter__()):
                if (number, trouble) == (5, "signal") and trainer.run_state.stream.is_fetching:
                    os.kill(os.getpid(), signal.SIGTERM)
                if (number, trouble) == (6, "loader") and trainer.run_state.stream.is_fetching:
                    raise KeyError("planted")
                yield batch

    found = []
    for is_late in (True, False):
        trainer = build(kit, is_late, bad=[5], batches=Batches(kit.batches(15)))
        with suppress(TrainingInterrupted), pytest.raises(NonFiniteError, match="At iteration 5"):
            trainer.train()
        assert checkpoint_names(trainer.work_dir) == ["iter_4.safetensors"]
        found.append(outcome(kit, trainer))
    assert_same_bits(*found)


def test_an_evaluation_and_its_best_checkpoint_see_their_own_update(kit):
    def run(is_late):
        evaluation = nt.EvalHook(4, lambda: nt.evaluate(trainer.model, kit.batches(2), "mse"))
        hooks = [evaluation, nt.BestCheckpointHook("mse", "min"), hook()]
        (trainer := build(kit, is_late, hooks=hooks, max_epochs=0, max_iters=14)).train()
        best = nt.read_checkpoint(f"{trainer.ckpt_dir}/best.safetensors")
        return best.weights | {"scores": np.array(jsonl_points(trainer.work_dir)["mse"])}

    assert_same_bits(run(True), run(False))


@pytest.mark.parametrize("options", [*OPTIONS, {"enable_amp": True}], ids=str)
@pytest.mark.parametrize(
    "kit", [pytest.param("torch", marks=pytest.mark.needs("torch"))], indirect=True
)
def test_a_steady_step_makes_no_blocking_read(kit, monkeypatch, options):
    import torch

    from neutral_train_torch.transfers import LateRead

    reads, waits, wait = [], [], LateRead.wait
    names = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__array__"}

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_generator = args and getattr(args[0], "dtype", None) is torch.uint8  # On the host.
            if function.__name__ in names and not is_generator:
                reads.append(trainer.cur_iter)
            return function(*args, **kwargs or {})

    def noted(self):
        waits.append(trainer.cur_iter)
        with torch._C.DisableTorchFunction():
            return wait(self)

    monkeypatch.setattr(LateRead, "wait", noted)
    trainer = build(kit, True, SPECS[2], log_period=50, **options)
    with Counting():
        trainer.train()
    steady = range(3, 14)
    assert reads and not set(reads) & set(steady)
    assert sum(each in steady for each in waits) <= len(steady) // options.get("accumulate", 1)
