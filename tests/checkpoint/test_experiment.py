"""No run takes over another's weights, and the same script always finds its own."""

import argparse
import os
import random
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neutral_train as nt
from neutral_train.checkpoint import resume_rule
from neutral_train.errors import CheckpointError, UsageError
from neutral_train.utils.checksum import agree, checksum
from support import (
    assert_same_bits,
    checkpoint_names,
    differ,
    full_run,
    hook,
    jsonl_points,
    kit_for,
    stop_after,
    tensorboard_points,
)


def as_in_a_new_process():
    resume_rule._trained_here.clear()


def contents(folder="work_dir"):
    return {path.read_bytes() for path in Path(folder).rglob("*.safetensors")}


def weighted(factor):
    return lambda output, target: factor * ((output - target) ** 2).mean()


def by_list(factors):
    return lambda output, target: factors[0] * ((output - target) ** 2).mean()


def by_keywords(options):
    def loss(output, target, power):
        return ((output - target).abs() ** power).mean()

    return lambda output, target: loss(output, target, **options)


@dataclass
class Settings:
    drop_path: float
    epochs: int = 0

    @property
    def keep(self):
        return 1 - self.drop_path


def by_property(settings):
    return lambda output, target: settings.keep * ((output - target) ** 2).mean()


def scaling(factor):
    return lambda samples: tuple(factor * np.stack(part) for part in zip(*samples, strict=True))


class OnDevice:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class FoldSampler:
    def __init__(self, chosen):
        self.chosen = random.sample(chosen, len(chosen))

    def __len__(self):
        return len(self.chosen)

    def __iter__(self):
        return iter(sorted(self.chosen))


def sampled(kit, chosen):
    return kit.native_loader(list(zip(*kit.data(), strict=True)), 4, sampler=FoldSampler(chosen))


def loader(kit, seed=5, batch_size=8, **options):
    return nt.data.Loader(nt.data.ArrayDataset(*kit.data(seed=seed)), batch_size, **options)


def relabelled(kit):
    inputs, targets = kit.data()
    targets[17, 1] += 0.01
    return nt.data.Loader(nt.data.ArrayDataset(inputs, targets), 8)


def frozen(kit):
    nt.freeze_module((model := kit.mlp())[0])
    return model


def own_forward(kit, function):
    return kit.module(function, layer=kit.linear(4, 2))


# Each is the arguments of a first run and of another, and a word of the refusal.
CHANGES = {
    "rate": lambda kit: ({}, {"optimizer": nt.optim.SGD(0.01)}, "rate was 0.1 and is now 0.01"),
    "rule": lambda kit: ({}, {"optimizer": nt.optim.Adam(0.1)}, "Adam"),
    "decay": lambda kit: ({}, {"optimizer": nt.optim.SGD(0.1, 0, 0.1)}, "weight_decay"),
    "clipping": lambda kit: ({}, {"clip_grad_norm": 0.1}, "clip_grad_norm"),
    "width": lambda kit: ({}, {"model": kit.mlp((4, 9, 2))}, "shapes differ"),
    "layer": lambda kit: (
        {},
        {"model": kit.sequential(kit.linear(4, 8), kit.relu(), kit.linear(8, 2))},
        "layer 1",
    ),
    "dropout": lambda kit: (
        {"model": kit.mlp(dropout=0.1)},
        {"model": kit.mlp(dropout=0.5)},
        "0.5",
    ),
    "frozen": lambda kit: ({}, {"model": frozen(kit)}, "frozen"),
    "forward": lambda kit: (
        {"model": own_forward(kit, lambda net, x: net.layer(x))},
        {"model": own_forward(kit, lambda net, x: net.layer(x) * 2)},
        "code of the model",
    ),
    "named loss": lambda kit: ({}, {"loss_fn": "l1"}, "was mse and is now l1"),
    "loss's factor": lambda kit: ({"loss_fn": weighted(1)}, {"loss_fn": weighted(2)}, "factor"),
    "partial": lambda kit: (
        {"loss_fn": partial(lambda o, y, p: ((o - y).abs() ** p).mean(), p=2)},
        {"loss_fn": partial(lambda o, y, p: ((o - y).abs() ** p).mean(), p=3)},
        "was 2 and is now 3",
    ),
    "list": lambda kit: ({"loss_fn": by_list([1])}, {"loss_fn": by_list([2])}, "factors"),
    "keywords": lambda kit: (*({"loss_fn": by_keywords({"power": n})} for n in (2, 3)), "power"),
    "property": lambda kit: (
        *({"loss_fn": by_property(Settings(n))} for n in (0, 0.5)),
        "drop_path",
    ),
    "batch_weight": lambda kit: (
        *({"batch_weight": f} for f in (len, lambda b: 1)),
        "batch_weight",
    ),
    "collate": lambda kit: (
        *({"loader": loader(kit, collate=scaling(n))} for n in (1, 2)),
        "factor",
    ),
    "wrapper": lambda kit: (*({"loader": OnDevice(loader(kit, n))} for n in (1, 2)), "samples"),
    "sampler": lambda kit: (
        *({"loader": sampled(kit, range(n, 24, 2))} for n in (0, 1)),
        "samples",
    ),
    "batches": lambda kit: ({}, {"loader": kit.batches()[::-1]}, "samples are others"),
    "one label": lambda kit: ({"loader": loader(kit)}, {"loader": relabelled(kit)}, "samples"),
    "batch size": lambda kit: ({"loader": loader(kit)}, {"loader": loader(kit, 5, 4)}, "was 8"),
    "native loader": lambda kit: (
        *(
            {"loader": kit.native_loader(list(zip(*kit.data(seed=n), strict=True)), 8)}
            for n in (1, 2)
        ),
        "samples are others",
    ),
    "schedule": lambda kit: (
        {"scheduler": nt.schedules.Exponential(0.5)},
        {"scheduler": nt.schedules.Exponential(0.9)},
        "gamma",
    ),
    "unit": lambda kit: (
        {"scheduler": nt.schedules.Exponential(0.5)},
        {"scheduler": nt.schedules.Exponential(0.5), "by_epoch": False},
        "was epochs and is now updates",
    ),
    "warmup": lambda kit: ({}, {"warmup_t": 3}, "warmup"),
    "seed": lambda kit: ({"seed": 1}, {"seed": 2}, "seed"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_experiment_is_refused_or_trains_by_itself(kit, trainer_for, change):
    def build(which, **options):
        nt.set_random_seed(0)
        return trainer_for(**CHANGES[change](kit)[which], **options)

    first = build(0)
    first.register_hook(stop_after(3))
    first.train()
    before = contents()
    with pytest.raises(UsageError, match=rf"{CHANGES[change](kit)[2]}.* auto_resume=False"):
        build(1).train()
    assert contents() == before
    first = build(0)
    first.train()
    before, metrics = contents(), jsonl_points()
    as_in_a_new_process()
    second = build(1)
    second.train()
    alone = build(1, work_dir="alone")
    alone.train()
    assert (first.start_iter, second.start_iter) == (4, 0)
    assert_same_bits(kit.weights(second.model), kit.weights(alone.model))
    set_aside = max(Path("work_dir/superseded").iterdir())
    assert (contents(set_aside), jsonl_points(set_aside)) == (before, metrics)


class OwnGenerator(full_run.Augmented):
    def __init__(self, kit):
        super().__init__(kit)
        self.generator, self.num_read, self.file = np.random.default_rng(), 0, None

    def __getitem__(self, index):
        self.num_read, self.file = self.num_read + 1, self.file or object()
        noise = self.generator.normal() + np.random.default_rng().normal() * (index % 5 == 0)
        return self.inputs[index] + np.float32(noise), self.targets[index]


def with_bookkeeping(kit, epochs):
    def forward(net, inputs):
        net.num_calls += 1
        return net.layer(inputs) * net.settings.scale

    model = own_forward(kit, forward)
    model.settings = argparse.Namespace(scale=2.0, epochs=epochs)
    model.num_calls, model.made_at = epochs, time.time()
    return model


def with_messages(epochs):
    name, seen, began = f"run {epochs}", [], time.time() - epochs / 7

    def loss(output, target, settings):
        seen.append(time.time() - began)
        if len(seen) % settings.epochs == 0:
            print(f"{name}: {len(seen)} of {settings.epochs:3d}", flush=True)
        return settings.keep * ((output - target) ** 2).mean()

    return partial(loss, settings=Settings(0.5, epochs))


def unseeded(kit):
    model = kit.sequential(kit.deferred_linear(8), kit.dropout(0.5), kit.deferred_linear(2))
    return {"model": model, "loader": kit.native_loader(full_run.Augmented(kit), 8, shuffle=True)}


class Stream:
    def __iter__(self):
        return ((np.random.rand(8, 4), np.random.rand(8, 2)) for _ in range(3))


# The arguments of a run of so many epochs.
ALIKE = {
    "how it is run": lambda kit, epochs: {
        "loader": loader(kit, workers=epochs - 2),
        "log_period": epochs,
        "checkpoint_period": epochs,
        "max_num_checkpoints": epochs,
        "on_nonfinite": "skip" if epochs > 2 else "raise",
        "device": "cpu" if epochs > 2 else None,
    },
    "own generator": lambda kit, epochs: {"loader": nt.data.Loader(OwnGenerator(kit), 8)},
    "stream": lambda kit, epochs: {"loader": Stream()},
    "nothing seeded": lambda kit, epochs: unseeded(kit),
    "bookkeeping": lambda kit, epochs: {"model": with_bookkeeping(kit, epochs)},
    "messages": lambda kit, epochs: {"loss_fn": with_messages(epochs)},
    "sampler that shuffles": lambda kit, epochs: {"loader": sampled(kit, range(12))},
    "length": lambda kit, epochs: {"scheduler": nt.schedules.Cosine(epochs)},
    "length in updates": lambda kit, epochs: {
        "scheduler": nt.schedules.MultiStep([epochs * 3 // 2, epochs * 3 - 1]),
        "by_epoch": False,
        "warmup_t": epochs,
    },
    "rounding": lambda kit, epochs: {
        "loader": kit.batches(dtype="float32" if epochs > 2 else "float64")
    },
}


@pytest.mark.parametrize("case", ALIKE)
def test_the_same_experiment_continues_under_a_higher_limit(kit, trainer_for, case):
    for epochs, start in ((2, 0), (4, 6)):
        nt.set_random_seed()
        trainer = trainer_for(max_epochs=epochs, **ALIKE[case](kit, epochs))
        trainer.train()
        assert trainer.start_iter == start


def test_a_finished_run_is_loaded_and_says_so(kit, trainer_for, capsys):
    first, second = trainer_for(), trainer_for()
    first.train()
    as_in_a_new_process()
    second.train()
    assert "Nothing was trained" in capsys.readouterr().out
    assert_same_bits(kit.weights(second.model), kit.weights(first.model))
    assert not Path("work_dir/superseded").exists()


@pytest.mark.parametrize("stops_early", [False, True])
def test_each_fold_of_a_loop_trains_although_no_record_can_tell_them_apart(
    trainer_for, stops_early
):
    for _ in range(3):
        trainer = trainer_for(loader=Stream(), max_epochs=5)
        trainer.register_hook(nt.EvalHook(1, lambda: {"score": 1}))
        trainer.register_hook(nt.EarlyStoppingHook("score", "max", 1 if stops_early else 9))
        trainer.train()
        assert (trainer.start_iter, trainer.cur_epoch) == (0, 1 if stops_early else 4)
    assert sorted(os.listdir("work_dir/superseded")) == ["1", "2"]


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_second_phase_keeps_the_models_weights(kit, trainer_for, epochs):
    shared, apart = kit.mlp(), kit.mlp()
    for model, folders in ((shared, "aa"), (apart, "bc")):
        trainer_for(model, work_dir=folders[0]).train()
        trainer_for(model, nt.optim.SGD(0.01), max_epochs=epochs, work_dir=folders[1]).train()
    assert_same_bits(kit.weights(shared), kit.weights(apart))


def test_a_higher_limit_does_not_undo_what_was_done_to_the_same_model(kit, trainer_for):
    trainer_for(model := kit.mlp()).train()
    nt.set_value(model[0].bias, np.full(8, 7.0))
    pruned, seen = kit.weights(model), []
    second = trainer_for(model, max_epochs=3)
    second.register_hook(hook(before_train=lambda t: seen.append(kit.weights(model))))
    second.train()
    assert second.start_iter == 6
    assert_same_bits(seen[0], pruned)


def test_a_new_trainer_on_objects_that_have_been_trained_continues(kit, trainer_for):
    model = kit.sequential(kit.deferred_linear(8), kit.deferred_linear(2))
    optimizer = kit.native_sgd(model, 0.1, 0.9)
    schedule = kit.native_step_schedule(optimizer, 1, 0.5)
    first = trainer_for(model, optimizer, schedule, max_epochs=3)
    first.register_hooks([hook(after_epoch=lambda t: nt.freeze_module(model[0])), stop_after(4)])
    first.train()
    second = trainer_for(model, optimizer, schedule, max_epochs=3)
    second.train()
    assert second.start_iter == 5


def test_the_seed_of_the_script_counts(trainer_for):
    for seed in (1, 2):
        nt.set_random_seed(seed)
        trainer = trainer_for()
        trainer.train()
        assert trainer.start_iter == 0
        as_in_a_new_process()


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)
def test_pytorchs_own_seed_parts_finished_runs_only(trainer_for):
    import torch

    for seed, epochs, start in ((1, 2, 0), (2, 2, 0), (3, 3, 6)):
        torch.manual_seed(seed)
        trainer = trainer_for(max_epochs=epochs)
        trainer.train()
        assert trainer.start_iter == start
        as_in_a_new_process()
    torch.manual_seed(4)  # Within one process it is a loop over seeds, and no requeue.
    trainer_for(max_epochs=4).train()
    torch.manual_seed(5)
    with pytest.raises(UsageError, match="was 4 and is now 5"):
        trainer_for(max_epochs=5).train()


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)
@pytest.mark.parametrize("way", ["sampler", "subset", "list", "weights"])
def test_folds_of_one_large_dataset_are_told_apart(kit, trainer_for, way):
    from torch.utils import data

    def fold(indices):
        samples = [(np.ones(4, "f4"), np.ones(2, "f4"))] * 5000
        if way == "subset":
            return data.DataLoader(data.Subset(samples, indices), 8)
        sampler = list(indices) if way == "list" else data.SubsetRandomSampler(indices)
        if way == "weights":
            sampler = data.WeightedRandomSampler(np.bincount(indices, minlength=5000), 4500)
        return data.DataLoader(samples, 8, sampler=sampler)

    trainer_for(loader=fold(range(4500)), max_iters=1).train()
    with pytest.raises(UsageError, match="samples are others"):
        trainer_for(loader=fold([*range(4499), 4999]), max_iters=2).train()


def test_reading_the_data_leaves_no_mark(kit, trainer_for):
    class Drawing(OwnGenerator):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + np.float32(kit.uniform()), self.targets[index]

    def draws(takes_record):
        nt.set_random_seed(3)
        dataset = Drawing(kit)
        dataset.generator = np.random.default_rng(0)
        trainer = trainer_for(loader=nt.data.Loader(dataset, 8))
        if takes_record:
            trainer.save_checkpoint("first")
        generators = random.random(), np.random.rand(), kit.uniform(), dataset.generator.random()
        return generators, dataset.num_read, dataset.file

    assert draws(True) == draws(False)


def test_a_large_dataset_is_read_at_a_few_dozen_places(trainer_for):
    read = []

    class Large:
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            read.append(index)
            return np.ones(4), np.ones(2)

    trainer_for(loader=nt.data.Loader(Large(), 8)).save_checkpoint("first")
    assert len(read) == 64 and np.diff(sorted({*read, 10**6})).max() < 60_000


@given(st.integers(1, 200_000), st.integers(0, 10**6), st.booleans())
def test_a_checksum_notices_one_value_and_forgives_rounding(size, place, is_whole):
    values = np.random.RandomState(size).randn(size) + 3
    values = values.round().astype(int) if is_whole else values
    changed = values.copy()
    changed[place % size] += 1
    assert agree(checksum([values]), checksum(np.array_split(values.astype("float32"), 3)))
    assert not agree(checksum([values]), checksum([changed]))


def test_a_named_run_continues_under_new_settings_and_says_what_changed(
    trainer_for, warnings_logged
):
    trainer_for(work_dir="old").train()
    trainer = trainer_for(optimizer=nt.optim.SGD(0.01), max_epochs=3)
    trainer.train("old")
    assert trainer.start_iter == 6
    assert warnings_logged() == [
        "Continuing under new settings: the learning rate was 0.1 and is now 0.01."
    ]


def test_other_class_names_are_refused_even_by_name(kit, trainer_for):
    def build(*classes):
        data = loader(kit)
        data.dataset.classes = classes
        return trainer_for(loader=data, max_epochs=len(classes[0]))

    build("a", "b").train()
    for start in (None, "work_dir"):
        with pytest.raises(CheckpointError, match="class 0 was 'a' and is now 'bb'"):
            build("bb", "c").train(start)


def test_load_checkpoint_never_leaves_a_model_without_its_weights(kit, trainer_for):
    first, second = trainer_for(), trainer_for()
    first.train()
    second.load_checkpoint(auto_resume=True)
    assert_same_bits(kit.weights(second.model), kit.weights(first.model))
    with pytest.raises(CheckpointError, match="another experiment"):
        trainer_for(loss_fn="l1").load_checkpoint(auto_resume=True)


def test_a_whole_run_is_set_aside_and_the_users_files_stay(kit, trainer_for):
    first = trainer_for(max_epochs=3)
    first.train()
    curves = tensorboard_points()
    own = ["notes.txt", "config.yaml", "checkpoints/copy.safetensors", "tb_logs/mine"]
    for name in own:
        Path("work_dir", name).write_bytes(
            Path("work_dir/checkpoints/epoch_0.safetensors").read_bytes()
        )
    trainer_for(max_epochs=1, max_num_checkpoints=1).train(auto_resume=False)
    assert all(Path("work_dir", name).exists() for name in own)
    assert checkpoint_names() == ["copy.safetensors", "epoch_0.safetensors"]
    assert len(checkpoint_names("work_dir/superseded/1")) == 3
    assert tensorboard_points("work_dir/superseded/1/tb_logs") == curves
    assert len(nt.debug.read_events("work_dir").scalars["lr"]) == 1
    assert "Epoch: [2]" in Path("work_dir/superseded/1/log_rank0.txt").read_text()
    again = trainer_for(max_epochs=4, work_dir="work_dir/superseded/1")
    again.train()
    assert again.start_iter == 9


@pytest.mark.parametrize("num_moved", range(5))
def test_setting_aside_survives_a_kill(trainer_for, monkeypatch, num_moved):
    import shutil

    def move_or_die(*paths, move=shutil.move):
        if next(count) == num_moved:
            raise KeyboardInterrupt
        move(*paths)

    trainer_for().train()
    before, count = contents(), iter(range(99))
    monkeypatch.setattr(shutil, "move", move_or_die)
    with pytest.raises(KeyboardInterrupt):
        trainer_for().train(auto_resume=False)
    trainer = trainer_for(max_epochs=3)
    trainer.train()
    assert trainer.start_iter == 0 and contents("work_dir/superseded") == before
    assert len(jsonl_points("work_dir/superseded/1")["lr"]) == 2


def test_going_back_moves_the_later_files_and_their_logs_together(trainer_for):
    trainer_for(max_epochs=4).train()
    before = contents()
    trainer_for(max_epochs=3, loss_fn="l1").train("work_dir/checkpoints/epoch_1.safetensors")
    assert before < contents()
    assert checkpoint_names("work_dir/superseded/1") == [f"epoch_{n}.safetensors" for n in (2, 3)]
    assert [step for step, _ in jsonl_points("work_dir/superseded/1")["lr"]] == [8, 11]


def test_a_save_before_training_does_not_hide_the_folders_run(trainer_for):
    for epochs, start in ((2, 0), (3, 6)):
        trainer = trainer_for(max_epochs=epochs)
        trainer.save_checkpoint("initial")
        trainer.train()
        assert trainer.start_iter == start and "initial" in checkpoint_names()


def test_an_earlier_trainer_does_not_write_over_a_later_ones_run(trainer_for):
    first = trainer_for(max_epochs=1)
    first.train()
    trainer_for(loss_fn="l1").train(auto_resume=False)
    before, first.max_epochs = contents(), 2
    first.train()
    assert before < contents()


@pytest.mark.needs("torch", "mxnet")
def test_the_other_backend_continues_the_same_experiment_only(kit):
    def build(kit, epochs, **model):
        parts = kit.mlp(**model), nt.optim.Adam(0.1), nt.schedules.Cosine(epochs), loader(kit)
        return nt.Trainer(*parts, max_epochs=epochs, loss_fn="mse", seed=1)

    other = kit_for("torch" if kit.name == "mxnet" else "mxnet")
    build(kit, 2, dropout=0.1).train()
    with pytest.raises(UsageError, match=r"was 0\.1 and is now 0\.5"):
        build(other, 3, dropout=0.5).train()
    same, wider = build(other, 3, dropout=0.1), build(kit, 3, dropout=0.1, sizes=(4, 9, 2))
    same.train()
    as_in_a_new_process()
    wider.train()
    assert (same.start_iter, wider.start_iter) == (6, 0)


def test_the_runs_seed_reaches_a_loader_that_has_none(kit, trainer_for):
    def weights(run_seed, own_seed=None):
        data = nt.data.Loader(loader(kit).dataset, 8, True, seed=own_seed)
        trainer = trainer_for(loader=data, seed=run_seed)
        trainer.train(auto_resume=False)
        return kit.weights(trainer.model)

    assert differ(weights(1), weights(2))
    assert_same_bits(weights(1), weights(2, own_seed=1))
    assert_same_bits(weights(None), weights(2, own_seed=0))
