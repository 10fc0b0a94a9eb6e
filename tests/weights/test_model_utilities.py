import copy

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import assert_close, assert_same_bits, hook


def two_part_model(kit):
    backbone = kit.sequential(kit.linear(4, 4, bias=False), kit.batch_norm(4))
    return kit.sequential(backbone, kit.mlp(norm=True)), backbone


def moved(before, after):
    return {name for name in before if not np.array_equal(before[name], after[name])}


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("hybridize", [False, True])
def test_a_frozen_backbone_never_moves(kit, trainer_for, native, hybridize):
    model, backbone = two_part_model(kit)
    model = kit.sequential(kit.linear(4, 4), model)  # So that backward passes through it.
    nt.freeze_module(backbone)
    optimizer = kit.native_sgd(model, 0.1, 0.9, 0.1) if native else nt.optim.AdamW(0.1)
    before = kit.weights(model)
    trainer = trainer_for(model, optimizer, compile=hybridize and kit.name == "mxnet")
    trainer.register_hook(nt.EvalHook(1, lambda: nt.evaluate(model, kit.batches(), "mse")))
    trainer.train()
    assert moved(before, kit.weights(model)) == {n for n in before if not n.startswith("1.0.")}


def test_a_frozen_norm_uses_its_running_statistics_in_training(kit, trainer_for):
    model, backbone = two_part_model(kit)
    nt.freeze_module(backbone)
    seen, (x, _) = [], kit.batches()[0]
    frozen = copy.deepcopy(backbone)
    wrapper = kit.module(
        lambda self, x: self.head(seen.append(self.body(x)) or seen[-1]), body=frozen, head=model[1]
    )
    trainer_for(wrapper, max_iters=1).train()
    expected = x @ kit.weights(backbone)["0.weight"].T / np.sqrt(1 + 1e-5)
    np.testing.assert_allclose(kit.numpy(seen[0]), expected, atol=1e-6)


def test_freezing_and_unfreezing_in_the_middle_of_a_run(kit, trainer_for):
    model, backbone = two_part_model(kit)
    history = [kit.weights(backbone)]
    actions = [nt.freeze_module, nt.unfreeze_module, lambda module: None]

    def after_epoch(trainer):
        history.append(kit.weights(backbone))
        actions[trainer.cur_epoch](backbone)

    options = {"max_epochs": 3, "compile": kit.name == "mxnet"}
    trainer = trainer_for(model, nt.optim.SGD(0.1, 0.9, 0.1), **options)
    trainer.register_hook(hook(after_epoch=after_epoch))
    trainer.train()
    everything = set(history[0])
    assert [moved(history[n], history[n + 1]) for n in range(3)] == [everything, set(), everything]


def test_trainable_parameters_are_listed_once(kit):
    shared, frozen = kit.linear(4, 4), kit.linear(4, 4)
    model = kit.module(None, a=shared, b=shared, c=frozen, norm=kit.batch_norm(4))
    nt.freeze_module(frozen)
    names = [name for name, _ in nt.get_trainable_parameters(model, with_name=True)]
    assert names[:2] == ["a.weight", "a.bias"]
    assert [name.split(".")[0] for name in names[2:]] == ["norm", "norm"]
    assert nt.get_trainable_parameters(model)[0] is shared.weight


def test_set_value(kit):
    layer, array = kit.linear(2, 1), kit.array(np.zeros(2, "float32"))
    nt.set_value(layer.weight, np.array([[1.0, 2.0]]))
    nt.set_value(array, 3)
    assert kit.weights(layer)["weight"].tolist() == [[1, 2]]
    assert (kit.numpy(array).tolist(), kit.numpy(array).dtype) == ([3, 3], "float32")
    with pytest.raises(UsageError, match=r"shape \(1, 2\) from one of shape \(2,\)"):
        nt.set_value(layer.weight, np.ones(2))


def test_get_device_and_to_device(kit, trainer_for):
    model = trainer_for(device=kit.other_device).model
    assert nt.get_device(model) == nt.get_device(model[0].weight) == kit.other_device
    batch = nt.to_device({"x": np.ones(2), "y": [kit.array(np.ones(2)), "text"]}, kit.other_device)
    assert [nt.get_device(batch["x"]), nt.get_device(batch["y"][0])] == [kit.other_device] * 2
    assert batch["y"][1] == "text"
    assert kit.is_array(nt.to_device((np.ones(2), kit.array(np.ones(2))), "cpu")[0])
    with pytest.raises(UsageError, match="not str"):
        nt.get_device("cpu")


@pytest.mark.slow  # Half a minute in the C++ compiler.
def test_compile_really_compiles_and_trains_alike(kit, trainer_for):
    def forward(self, x):
        import sys

        compiling.append(kit.name == "torch" and sys.modules["torch"].compiler.is_compiling())
        return self.net(x)

    compiling = []
    compiled = trainer_for(kit.module(forward, net=kit.mlp(norm=True)), compile=True)
    eager = trainer_for(
        kit.module(lambda self, x: self.net(x), net=kit.mlp(norm=True)), work_dir="e"
    )
    compiled.train()
    eager.train()
    if kit.name == "torch":
        assert all(compiling)
    else:
        assert ("static_shape", True) in compiled.model.net._flags
        assert compiled.model.net._cached_op is not None
    assert_close(kit.weights(compiled.model), kit.weights(eager.model), 1e-4)
    eager.load_checkpoint("work_dir/checkpoints/epoch_1.safetensors")
    assert_same_bits(kit.weights(eager.model), kit.weights(compiled.model))
