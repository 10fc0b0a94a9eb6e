import numpy as np
import pytest

import neutral_train as nt
from support import assert_same_bits, full_run, kit_for

LOOKS = {
    "summary": lambda t, batch: nt.debug.summary(t.model, batch[0], mode="train"),
    "infer_shapes": lambda t, batch: nt.debug.infer_shapes(t.model, (8, 4), mode="train"),
    "diagnose": lambda t, batch: nt.debug.diagnose(t, overfit_steps=3),
    "hessian": lambda t, batch: nt.debug.hessian(
        t.model, batch, "mse", mode="train", trace_samples=2
    ),
    "find_nonfinite": lambda t, batch: nt.debug.find_nonfinite(t.model, batch, "mse"),
    "watch": lambda t, batch: t.register_hook(nt.debug.WatchHook(period=2)),
}


def train(kit, work_dir, inspect, loader="native"):
    nt.set_random_seed(0)
    layers = [
        kit.deferred_linear(8),
        kit.deferred_batch_norm(),
        kit.dropout(0.5),
        kit.deferred_linear(2),
    ]
    model, dataset = kit.compiled(kit.sequential(*layers)), full_run.Augmented(kit)
    loader = {
        "native": kit.native_loader(dataset, 4, shuffle=True),
        "neutral": nt.data.Loader(dataset, 4, shuffle=True),
        "generator": (batch for batch in kit.batches(30)),
    }[loader]
    optimizer = kit.native_adam(model, 0.01)
    trainer = nt.Trainer(
        model, optimizer, None, loader, max_iters=4, loss_fn="mse", work_dir=work_dir
    )
    for limit in (4, 8):  # Before the weights exist, and once there are traces.
        trainer.max_iters = limit
        inspect(trainer, kit.batches()[0])
        trainer.train()
    return kit.weights(model)


@pytest.mark.parametrize(
    ("name", "loader"),
    [*((n, "native") for n in LOOKS), ("diagnose", "neutral"), ("diagnose", "generator")],
)
def test_a_seeded_run_is_the_same_with_and_without_a_look(kit, name, loader):
    expected = train(kit, "plain", lambda *_: None, loader)
    assert_same_bits(train(kit, "looked", LOOKS[name], loader), expected)


@pytest.mark.parametrize("name", [name for name in LOOKS if name != "watch"])
def test_modes_gradients_and_traces_stay(kit, trainer_for, name):
    model, (inputs, targets) = kit.compiled(kit.mlp(norm=True)), kit.batches()[0]
    trainer = trainer_for(model)
    kit.backward(lambda: model(kit.array(inputs)).sum())
    if kit.name == "torch":
        model[1].eval()

    def state():
        arrays = kit.weights(model) | {
            f"d {n}": kit.numpy(g) for n, g in kit.gradients(model).items()
        }
        return arrays, [
            (id(v), k) for layer in (model, *model) for k, v in sorted(vars(layer).items())
        ]

    arrays, attributes = state()
    LOOKS[name](trainer, (inputs, targets))
    assert_same_bits(state()[0], arrays)
    assert state()[1] == attributes


@pytest.mark.needs("mxnet")
def test_a_net_that_was_never_initialised_stays_so():
    kit_for("mxnet")
    from mxnet.gluon import nn

    layer = nn.Dense(3, activation="relu")
    for given in ((2, 5), np.zeros((2, 5))):
        assert [(row.name, row.num_params) for row in nt.debug.summary(layer, given).layers] == [
            ("", 18)
        ]
    assert layer.weight.shape == (3, 0) and not layer.weight._deferred_init
