"""Batches that are accumulated or evaluated in parts give the result of one large batch."""

from collections import namedtuple
from functools import partial

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import NonFiniteError, UsageError
from support import assert_close, assert_same_bits, jsonl_points

LABELS = np.array([-100, -100, 1, -100, 0, 1, 1, 0])
torch_only = pytest.mark.parametrize(
    "kit", [pytest.param("torch", marks=pytest.mark.needs("torch"))], indirect=True
)


def in_parts(*arrays):
    return [tuple(array[start:end] for array in arrays) for start, end in ((0, 2), (2, 5), (5, 8))]


def assert_like_one_batch(kit, trainer_for, targets, loss, **options):
    def result(batches):
        model = kit.mlp(dtype="float64")
        score = nt.evaluate(model, batches, {"loss": loss}, **options)["loss"]
        settings = {"loss_fn": loss, "accumulate": len(batches), **options}
        trainer_for(model, loader=batches, **settings).train(auto_resume=False)
        return kit.weights(model) | {"score": np.array(score)}

    inputs = kit.data(8, "float64")[0]
    assert_close(result(in_parts(inputs, targets)), result([(inputs, targets)]), 1e-12)


def test_ignored_labels_weigh_nothing(kit, trainer_for):
    assert_like_one_batch(kit, trainer_for, LABELS, "cross_entropy")


@torch_only
@pytest.mark.parametrize("case", ["plain", "index", "weights", "sum", "function", "masked vector"])
def test_pytorchs_losses_are_read(kit, trainer_for, case):
    import torch
    from torch.nn import CrossEntropyLoss, functional

    loss = {
        "plain": CrossEntropyLoss(label_smoothing=0.1),
        "index": CrossEntropyLoss(ignore_index=7),
        "weights": torch.nn.NLLLoss(torch.tensor([0.2, 3.0], dtype=torch.float64)),
        "sum": CrossEntropyLoss(reduction="sum"),
        "function": partial(functional.cross_entropy, ignore_index=7),
        "masked vector": lambda o, y: functional.cross_entropy(o, y, reduction="none")[y != 1],
    }[case]
    labels = np.where(LABELS < 0, 7, LABELS) if case in ("index", "function") else LABELS
    if case == "masked vector":
        labels = np.array([0, 0, 0, 1, 0, 0, 0, 0])
    assert_like_one_batch(kit, trainer_for, labels, loss)


def test_a_weight_of_ones_own_also_silences_a_batch_that_divides_by_zero(kit, trainer_for):
    def loss(output, mask):
        return (output**2 * mask).sum() / mask.sum()

    mask = np.stack([LABELS >= 0, LABELS > 0], axis=1).astype("float64")
    assert_like_one_batch(kit, trainer_for, mask, loss, batch_weight=lambda batch: batch[1].sum())


def test_sequences_of_unequal_length_count_by_their_elements(kit, trainer_for):
    def trained(batches):
        layer = kit.linear(4, 2, "float64")
        model = kit.module(lambda net, x: net.layer(x.reshape(-1, 4)), layer=layer)
        trainer_for(model, loader=batches, accumulate=len(batches)).train(auto_resume=False)
        return kit.weights(model)

    x, y = kit.data(8, "float64")
    assert_close(trained([(x[None, :2], y[:2]), (x[None, 2:], y[2:])]), trained([(x, y)]), 1e-12)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_update_without_labels_is_skipped(kit, trainer_for, accumulate):
    def trained(*labels):
        batches = [(kit.data(2)[0], np.array(each)) for each in labels for _ in range(accumulate)]
        model, options = kit.mlp(), {"accumulate": accumulate, "loss_fn": "cross_entropy"}
        trainer_for(model, nt.optim.SGD(0.1, 0.9, 0.1), loader=batches, **options).train(
            None, False
        )
        return kit.weights(model)

    assert_same_bits(trained([0, 1], [-100, -100]), trained([0, 1]))
    with pytest.raises(NonFiniteError, match=r"no label that counts.* 25 skipped"):
        trained(*[[-100, -100]] * 13)


def test_a_bad_weight_is_explained(trainer_for):
    with pytest.raises(UsageError, match="batch_weight must be a function"):
        trainer_for(batch_weight=8)
    with pytest.raises(UsageError, match="batch_weight must be a number of at least 0"):
        trainer_for(batch_weight=lambda batch: -1, accumulate=2).train()


@pytest.mark.parametrize("holder", [namedtuple("Output", "loss logits"), dict])
def test_an_output_with_predictions_trains_on_its_loss_alone(kit, trainer_for, holder):
    def trained(pack):
        def forward(net, batch):
            logits = net.layer(batch[0])
            return pack(loss=((logits - batch[1][:, :1]) ** 2).mean(), logits=logits)

        model = kit.module(forward, layer=kit.linear(4, 1))
        trainer_for(model, loss_fn=None).train(auto_resume=False)
        return kit.weights(model) | {"score": nt.evaluate(model, kit.batches())["loss"]}

    assert_same_bits(trained(holder), trained(lambda loss, logits: loss))


def test_beside_a_term_named_loss_only_further_terms_are_added(kit, trainer_for):
    def terms(output, target):
        part, further = ((output - target) ** 2).mean(), output.abs().mean()
        return {"loss": 2 * part, "part": part, "further": further, "reading": further.detach()}

    trainer_for(loss_fn=terms, max_iters=1).train()
    logged = {name: points[0][1] for name, points in jsonl_points().items()}
    assert logged["total_loss"] == pytest.approx(2 * logged["part"] + logged["further"])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_prediction_for_each_sample_is_no_term(kit, trainer_for, shape):
    def trained(names):
        def terms(output, target):
            prediction = output.reshape(shape)
            error = prediction.reshape(-1) - target[:, 0]
            return dict(zip(names, (error**2, prediction), strict=False))

        trainer_for(model := kit.linear(4, 1), loss_fn=terms).train(auto_resume=False)
        return kit.weights(model)

    assert_same_bits(trained(["loss", "prediction"]), trained(["loss"]))


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("kit", ["mxnet"], indirect=True)
def test_terms_from_one_hybridized_block_are_refused_beside_a_loss(kit, trainer_for):
    from mxnet import gluon

    both = gluon.nn.HybridLambda(lambda F, x: (F.square(x).mean() + x.mean(), x.mean()))
    both.hybridize()
    terms = lambda output, _: dict(zip(("loss", "part"), both(output), strict=True))  # noqa: E731
    with pytest.raises(UsageError, match="whether the loss holds that term"):
        trainer_for(loss_fn=terms).train()


@pytest.mark.parametrize("size", [1, 4, 9])
def test_a_value_for_each_sample_weighs_by_samples_whatever_the_labels(kit, size):
    labels = np.zeros((9, 50), "float32")
    labels[-1] = 1
    model = kit.module(lambda net, batch: batch["labels"].mean(axis=1), unused=kit.linear(1, 1))
    batches = [{"labels": labels[n : n + size]} for n in range(0, 9, size)]
    assert nt.evaluate(model, batches) == {"loss": pytest.approx(1 / 9)}
