"""Ranks with batch B make the updates of one process with their batches together."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from support import assert_close, assert_same_bits, hook, jsonl_points


def loader_of(kit, count, batch_size=12):
    dataset = nt.data.ArrayDataset(*kit.data(count, "float64"))
    return nt.data.Loader(dataset, batch_size // nt.get_world_size(), shuffle=True)


def fit(model, optimizer, loader, kind=nt.Trainer, hooks=(), **options):
    options = {"max_epochs": 3, "loss_fn": "mse", "log_period": 1} | options
    trainer = kind(model, optimizer, None, loader, work_dir=f"{nt.get_world_size()}", **options)
    trainer.register_hooks(hooks)
    trainer.train()
    return trainer


def train(kit, count, options):
    model = kit.mlp(dtype="float64")
    for parameter in nt.get_trainable_parameters(model) if nt.get_rank() else ():
        nt.set_value(parameter, np.ones(parameter.shape))  # Rank 0's weights count.
    options = dict(options)
    native = options.pop("native", False)
    optimizer = kit.native_sgd(model, 0.1, 0.9) if native else nt.optim.AdamW(0.05)
    fit(model, optimizer, loader_of(kit, count), **options)
    return kit.weights(model)


def assert_like_one_process(ranks, function, *arguments):
    first, *others = ranks.run(function, *arguments)
    for other in others:
        assert_same_bits(other, first)
    assert_close(first, function(ranks.kit, *arguments), 1e-6)
    return first


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (48, {}),
        (60, {"accumulate": 2, "clip_grad_norm": 0.1}),
        (43, {"accumulate": 3, "clip_grad_norm": 0.1, "clip_grad_value": 0.01, "native": True}),
        (25, {"native": True}),  # Rank 1 has no sample in the last batch.
        (25, {"accumulate": 2, "max_epochs": 0, "max_iters": 7}),
    ],
)
def test_weights_and_logged_losses(ranks_each_way, count, options):
    assert_like_one_process(ranks_each_way, train, count, options)
    for name in ("total_loss", "grad_norm")[: 1 + ("clip_grad_norm" in options)]:
        np.testing.assert_allclose(jsonl_points("2")[name], jsonl_points("1")[name], rtol=1e-6)


@pytest.mark.slow
def test_three_ranks(three_ranks):
    assert_like_one_process(three_ranks, train, 38, {"accumulate": 2, "clip_grad_norm": 0.1})


class Stream:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def train_on_a_stream(kit):
    model = kit.mlp(dtype="float64")
    fit(model, nt.optim.SGD(0.1), Stream(loader_of(kit, 60)), accumulate=3)
    return kit.weights(model)


def test_a_window_that_the_end_of_a_stream_closes_is_averaged_too(ranks):
    assert_like_one_process(ranks, train_on_a_stream)


def train_with_heads(kit):
    """Each sample names its head, so a head is used on one rank, on both or on none."""

    def loss(net, batch):
        inputs, heads = batch
        terms = [getattr(net, head)(inputs[n : n + 1]) ** 2 for n, head in enumerate(heads)]
        return sum(term.mean() for term in terms) / len(terms)

    heads = {name: kit.linear(4, 2, "float64", seed) for seed, name in enumerate("abc")}
    model, inputs = kit.module(loss, **heads), kit.data(2, "float64")[0]
    own = slice(None) if nt.get_world_size() == 1 else slice(nt.get_rank(), nt.get_rank() + 1)
    batches = [(inputs[own], names[own]) for names in ("ab", "aa", "ba", "bb", "aa", "aa")]
    fit(model, nt.optim.SGD(0.1, 0.9, 0.1), batches, loss_fn=None, accumulate=2)
    return kit.weights(model)


def test_heads_that_only_some_ranks_or_steps_use(ranks_each_way):
    weights = assert_like_one_process(ranks_each_way, train_with_heads)
    np.testing.assert_array_equal(
        weights["c.weight"], ranks_each_way.kit.initial((2, 4), 2, "float64")
    )


def train_and_unfreeze(kit):
    model = kit.mlp(dtype="float64")
    nt.freeze_module(model[0])
    thaw = hook(before_epoch=lambda t: nt.unfreeze_module(model[0]) if t.cur_epoch == 1 else None)
    fit(model, nt.optim.SGD(0.1), loader_of(kit, 24), hooks=[thaw])
    return kit.weights(model)


def test_a_layer_that_is_unfrozen_in_mid_run(ranks):
    assert_like_one_process(ranks, train_and_unfreeze)


def train_by_own_step(kit, with_second_optimizer, averages=True):
    model = kit.mlp(dtype="float64")
    second = kit.native_sgd(model, 0.05)

    class Own(nt.Trainer):
        def train_one_iter(self):
            inputs, targets = self.next_batch()
            optimizer = second if with_second_optimizer else self.optimizer
            getattr(optimizer, "zero_grad", list)()
            kit.backward(lambda: ((self.model(inputs) - targets) ** 2).mean())
            if with_second_optimizer and averages:
                self.average_gradients()
            optimizer.step(*[1] * (kit.name == "mxnet"))

    fit(model, nt.optim.SGD(0.1), loader_of(kit, 25), Own)
    return kit.weights(model)


@pytest.mark.parametrize("with_second_optimizer", [False, True])
def test_a_step_of_ones_own(ranks, with_second_optimizer):
    assert_like_one_process(ranks, train_by_own_step, with_second_optimizer)
    assert "WARNING" not in Path("2/log_rank0.txt").read_text()


def train_by_the_pieces(kit, options):
    class Own(nt.Trainer):
        def train_one_iter(self):
            inputs, targets = self.next_batch()
            for power in (2, 4):
                # PyTorch records gradients without it.
                with nullcontext() if kit.name == "torch" and options else self.forward_scope():
                    loss = ((self.model(inputs) - targets) ** power).mean()
                self.backward(loss)
            self.update()

    fit(model := kit.mlp(dtype="float64"), nt.optim.AdamW(0.05), loader_of(kit, 49), Own, **options)
    return kit.weights(model)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_grad_norm": 0.1}], ids=str)
def test_a_step_made_of_the_pieces(ranks, options):
    assert_like_one_process(ranks, train_by_the_pieces, options)


def train_on_two_batches_an_iteration(kit, updates_each):
    class Own(nt.Trainer):
        def train_one_iter(self):
            for is_last in (False, True):
                batch = self.next_batch()
                with self.forward_scope():
                    loss = self.compute_loss(batch)
                self.backward(loss)
                if is_last or updates_each:
                    self.update()

    model, limit = kit.mlp(dtype="float64"), {"max_epochs": 0, "max_iters": 2}
    fit(
        model, nt.optim.SGD(0.1), loader_of(kit, 37), Own, **limit
    )  # The last batch has one sample.
    return kit.weights(model)


@pytest.mark.parametrize("updates_each", [False, True])
def test_each_batch_of_an_iteration_has_its_own_weight(ranks, updates_each):
    assert_like_one_process(ranks, train_on_two_batches_an_iteration, updates_each)


def train_wrapped_on_two_losses(kit):
    import torch

    class Own(nt.Trainer):
        def train_one_iter(self):
            inputs, targets = self.next_batch()
            with self.forward_scope():
                losses = [((self.model(inputs) - targets) ** power).mean() for power in (2, 4)]
            for loss in losses:
                self.backward(loss)
            self.update()

    model = kit.mlp(dtype="float64")
    is_alone = nt.get_world_size() == 1
    wrapped = model if is_alone else torch.nn.parallel.DistributedDataParallel(model)
    fit(wrapped, nt.optim.SGD(0.1), loader_of(kit, 48), Own)
    return kit.weights(model)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("ranks", [("torch", "torchrun")], indirect=True, ids="-".join)
def test_two_backward_passes_through_the_users_own_wrapper(ranks):
    assert_like_one_process(ranks, train_wrapped_on_two_losses)


def train_deferred_by_the_pieces(kit):
    class Own(nt.Trainer):
        def train_one_iter(self):
            inputs, targets = self.next_batch()
            with self.forward_scope():
                loss = ((self.model(inputs) - targets) ** 2).mean()
            self.backward(loss)

    fit(kit.sequential(kit.deferred_linear(2)), nt.optim.SGD(0.1), loader_of(kit, 48), Own)


def test_gradients_at_each_ranks_own_first_weights_are_refused(ranks):
    for failure in ranks.outcomes(train_deferred_by_the_pieces):
        assert "Call the model once before train()" in failure.message


def test_a_step_that_lets_the_ranks_drift_is_told_the_fix(ranks):
    for failure in ranks.outcomes(train_by_own_step, True, False):
        assert failure.kind == "UsageError" and "call self.average_gradients()" in failure.message


def train_deferred(kit):
    nt.set_random_seed(nt.get_rank())
    layers = kit.deferred_linear(8), kit.deferred_batch_norm(), kit.tanh(), kit.deferred_linear(2)
    model = kit.sequential(*layers)
    optimizer = kit.native_sgd(model, 0.1, 0.9)
    fit(model, optimizer, loader_of(kit, 24), enable_amp=True, amp_dtype="float16", accumulate=2)
    return kit.weights(model)


def test_deferred_weights_and_running_statistics_are_the_same_on_every_rank(ranks_each_way):
    first, second = ranks_each_way.run(train_deferred)
    assert_same_bits(second, first)
    assert first["1.running_mean"].all()


def count_reductions(kit):
    import torch

    def count(state, bucket):
        reductions.append(1)
        done = torch.distributed.all_reduce(bucket.buffer().div_(2), async_op=True)
        return done.get_future().then(lambda future: future.value()[0])

    nt.barrier()
    reductions, model = [], kit.mlp(dtype="float64")
    given = torch.nn.parallel.DistributedDataParallel(model)
    given.register_comm_hook(None, count)
    trainer = fit(given, nt.optim.AdamW(0.05), loader_of(kit, 72), accumulate=3)
    assert trainer.model is given and trainer.model_or_module is model
    return len(reductions), kit.weights(model)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("ranks", [("torch", "torchrun")], indirect=True, ids="-".join)
def test_the_users_ddp_reduces_once_for_each_update(ranks):
    (count, weights), _ = ranks.run(count_reductions)
    assert count == 6  # Of 18 batches.
    assert_close(weights, train(ranks.kit, 72, {"accumulate": 3}), 1e-6)


def train_sparse(kit):
    table = kit.initial((20, 3), 0, "float64")
    if kit.name == "torch":
        import torch

        model = torch.nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)
    else:
        from mxnet.gluon import nn

        model = nn.Embedding(20, 3, dtype="float64", sparse_grad=True)
        model.initialize()
        nt.set_value(model.weight, table)
    dataset = nt.data.ArrayDataset(np.arange(24) % 9, np.ones((24, 3)))
    fit(model, kit.native_sgd(model, 0.5), nt.data.Loader(dataset, 8 // nt.get_world_size()))
    return kit.weights(model)


def test_sparse_gradients(ranks):
    assert_like_one_process(ranks, train_sparse)


def train_a_loss_with_parameters(kit):
    model, head = kit.mlp(dtype="float64"), kit.linear(2, 2, "float64", seed=nt.get_rank())
    both = kit.sequential(model, head)

    def loss(outputs, targets):
        return ((head(outputs) - targets) ** 2).mean()

    fit(model, kit.native_sgd(both, 0.1), loader_of(kit, 24), loss_fn=loss)
    return kit.weights(both)


def test_parameters_outside_the_model(ranks):
    assert_like_one_process(ranks, train_a_loss_with_parameters)


def train_with_ignored_labels(kit):
    model, labels = kit.mlp(dtype="float64"), np.arange(36) % 2
    labels[[0, 1, 2, 8, *range(18, 24)]] = -100  # All that rank 1 gets of the second batch.
    dataset = nt.data.ArrayDataset(kit.data(36)[0], labels)
    loader = nt.data.Loader(dataset, 12 // nt.get_world_size())
    fit(model, nt.optim.SGD(0.1), loader, loss_fn="cross_entropy", accumulate=2)
    return kit.weights(model)


def test_ignored_labels_count_for_nothing(ranks):
    assert_like_one_process(ranks, train_with_ignored_labels)


def train_something_awkward(kit, what):
    import torch
    from torch.utils.checkpoint import checkpoint

    def forward(net, inputs):
        if what == "cache":
            net.cache = torch.zeros(10 + nt.get_rank())
        hidden = net.first(inputs)
        return (
            checkpoint(net.last, hidden, use_reentrant=True)
            if what == "reentrant"
            else net.last(hidden)
        )

    first, last = kit.linear(4, 3, "float64"), kit.linear(3, 2, "float64", nt.get_rank())
    nt.barrier()
    is_wrapped = what == "partly wrapped" and nt.get_world_size() > 1
    wrapped = torch.nn.parallel.DistributedDataParallel(first) if is_wrapped else first
    model = kit.module(forward, first=wrapped, last=last)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    fit(model, nt.optim.SGD(0.1), loader_of(kit, 36), accumulate=2)
    return kit.weights(kit.sequential(first, last))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("what", ["cache", "reentrant", "partly wrapped"])
@pytest.mark.parametrize("ranks", [("torch", "torchrun")], indirect=True, ids="-".join)
def test_models_that_ddp_alone_gets_wrong(ranks, what):
    assert_like_one_process(ranks, train_something_awkward, what)


def train_deferred_by_own_step(kit):
    class Own(nt.Trainer):
        def train_one_iter(self):
            inputs, _ = self.next_batch()
            getattr(self.optimizer, "zero_grad", list)()
            kit.backward(lambda: (self.model(inputs) ** 2).mean())
            self.optimizer.step(*[1] * (kit.name == "mxnet"))

    nt.set_random_seed(nt.get_rank())
    model = kit.deferred_linear(2)
    fit(model, kit.native_sgd(model, 0.1, 0.9, 0.1), loader_of(kit, 24), Own)
    return kit.weights(model)


def test_deferred_weights_in_a_step_of_ones_own(ranks):
    assert_same_bits(*ranks.run(train_deferred_by_own_step))
    assert "WARNING" not in Path("2/log_rank0.txt").read_text()
