"""On ranks, several optimizers and closures equal one process, and resume exactly."""

import pytest

import neutral_train as nt
from support import assert_close, assert_same_bits, gan, stop_after


def build(kit, what, dtype):
    if what == "gan":
        return (gan.GanTrainer, *gan.build(kit, dtype))
    model = kit.mlp(dtype=dtype)
    if what == "two":
        return (
            nt.Trainer,
            model,
            [kit.native_sgd(model[0], 0.1, 0.9), kit.native_adam(model[2], 0.01)],
        )
    import torch

    from support.sam import SAM

    if what == "SAM":
        return nt.Trainer, model, SAM(model.parameters(), lr=0.1, momentum=0.9)
    search = {"max_iter": 3, "line_search_fn": "strong_wolfe"}
    return nt.Trainer, model, torch.optim.LBFGS(model.parameters(), **search)


def train(kit, what, options, stops=()):
    dtype = "float32" if "enable_amp" in options else "float64"
    for stop in (*stops, None):
        kind, model, optimizer = build(kit, what, dtype)
        dataset = nt.data.ArrayDataset(*kit.data(37, dtype))  # Rank 1 sits out the last batch.
        loader = nt.data.Loader(dataset, 12 // nt.get_world_size(), shuffle=True)
        folder = f"{nt.get_world_size()} {stops}"
        trainer = kind(
            model, optimizer, None, loader, max_epochs=3, loss_fn="mse", work_dir=folder, **options
        )
        trainer.register_hook(stop_after(stop))
        trainer.train()
    return kit.weights(model)


def check(ranks, what, options):
    first, second = ranks.run(train, what, options)
    assert_same_bits(second, first)
    assert_same_bits(ranks.run(train, what, options, (5,))[1], first)
    if "enable_amp" not in options:
        assert_close(first, train(ranks.kit, what, options), 1e-6)


@pytest.mark.parametrize(
    ("what", "options"),
    [
        ("two", {"accumulate": 2, "clip_grad_norm": 0.1}),
        ("gan", {}),
        ("gan", {"accumulate": 2, "clip_grad_norm": 0.1}),
        ("gan", {"enable_amp": True, "amp_dtype": "float16"}),
    ],
    ids=str,
)
def test_several_optimizers(ranks, what, options):
    check(ranks, what, options)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("ranks", [("torch", "torchrun")], indirect=True)
@pytest.mark.parametrize(("what", "accumulate"), [("SAM", 1), ("SAM", 2), ("LBFGS", 4)])
def test_closures(ranks, what, accumulate):
    check(ranks, what, {"accumulate": accumulate})
