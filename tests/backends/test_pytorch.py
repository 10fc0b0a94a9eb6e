import numpy as np
import pytest

import neutral_train as nt
from support import assert_close, assert_same_bits, hook, kit_for

pytestmark = pytest.mark.needs("torch")


def build(model, loader, optimizer=None, **options):
    options = {"max_epochs": 2, "loss_fn": "mse", **options}
    return nt.Trainer(model, optimizer or nt.optim.SGD(0.1), None, loader, **options)


def test_a_wrapped_model_is_saved_under_its_own_names():
    import torch

    kit = kit_for("torch")
    model = kit.mlp()
    trainer = build(torch.nn.DataParallel(model), kit.batches())
    trainer.train()
    assert trainer.model_or_module is model
    plain = build(kit.mlp(), kit.batches())
    plain.load_checkpoint(auto_resume=True)
    assert_same_bits(kit.weights(plain.model), kit.weights(model))


def test_modes_set_by_hooks():
    kit = kit_for("torch")
    model, modes = kit.mlp(norm=True).eval(), []
    model[0].register_forward_hook(lambda *_: modes.append((model.training, model[1].training)))
    trainer = build(model, kit.batches(1), max_epochs=3)
    trainer.register_hooks(
        [
            hook(before_train=lambda t: model[1].eval()),
            nt.EvalHook(1, lambda: None),
            hook(after_epoch=lambda t: model.eval() if t.cur_epoch == 1 else None),
        ]
    )
    trainer.train()
    assert modes == [(True, False), (True, False), (True, True)]


def test_sparse_gradients_are_clipped_like_dense_ones():
    import torch

    def weights(sparse):
        torch.manual_seed(0)
        model = torch.nn.Embedding(5, 2, sparse=sparse)
        batches = [(torch.tensor([1, 1, 3]), torch.ones(3, 2))]
        trainer = build(model, batches, clip_grad_norm=0.5, clip_grad_value=0.2)
        trainer.train(auto_resume=False)
        return kit_for("torch").weights(model)

    assert_close(weights(sparse=True), weights(sparse=False), 1e-6)


def test_the_losss_own_parameters_and_a_group_added_later_are_trained_and_saved():
    import torch

    kit = kit_for("torch")

    def parts():
        model, scale = kit.mlp(), torch.ones((), requires_grad=True)
        optimizer = kit.native_adam(model, 0.1)
        trainer = build(
            model, kit.batches(), optimizer, loss_fn=lambda o, y: ((o * scale - y) ** 2).mean()
        )
        optimizer.add_param_group({"params": [scale]})
        return trainer, scale

    (trainer, scale), (resumed, resumed_scale) = parts(), parts()
    trainer.train()
    resumed.load_checkpoint(auto_resume=True)
    assert resumed_scale.item() == scale.item() != 1
    assert scale.grad is None


def test_a_skipped_batch_does_not_poison_an_observer():
    import torch

    kit = kit_for("torch")

    class Peak(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("peak", torch.ones(1))

        def forward(self, x):
            self.peak = torch.maximum(self.peak, x.detach().abs().amax(0))
            return x / self.peak

    good = kit.batches(1)
    models = [kit.sequential(Peak(), kit.mlp()) for _ in range(2)]
    for model, batches in zip(
        models, ([(good[0][0] * float("inf"), good[0][1]), *good], good), strict=True
    ):
        build(model, batches, on_nonfinite="skip").train(auto_resume=False)
    assert_same_bits(*map(kit.weights, models))


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    import torch

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    (moved,) = nt.to_device([packed], torch.device("meta"))
    assert (moved.data.device.type, moved.batch_sizes.tolist()) == ("meta", [2, 1, 1])


def test_an_optimizer_with_no_rate_is_given_none():
    import torch

    class Signs(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.01 * parameter.grad.sign()

    kit = kit_for("torch")
    model = kit.mlp()
    trainer = build(model, kit.batches(), Signs(model.parameters(), {}))
    trainer.train()
    assert trainer.cur_iter == 5 and "lr" not in trainer.optimizer.param_groups[0]


def test_another_shape_outside_the_model_is_refused_before_anything_is_loaded():
    import torch

    kit = kit_for("torch")

    def with_centres(count):
        model, centres = kit.mlp(), torch.zeros(count, requires_grad=True)
        return build(model, kit.batches(), torch.optim.SGD([*model.parameters(), centres], 0.1))

    with_centres(1).train()
    other = with_centres(3)
    with pytest.raises(nt.errors.CheckpointError, match=r"\(1,\) in the file, \(3,\) here"):
        other.load_checkpoint("work_dir")
    assert_same_bits(kit.weights(other.model), kit.weights(kit.mlp()))


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"momentum": 0.9, "weight_decay": 0.1, "dampening": 0.3},
        {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
        {"momentum": 0.9, "maximize": True},
    ],
    ids=str,
)
def test_sgd_gives_the_bits_of_its_own_step(settings, fused):
    import torch

    kit = kit_for("torch")
    plain, model = kit.mlp(), kit.mlp()
    own, driven = (
        torch.optim.SGD(each.parameters(), 0.1, fused=fused, **settings) for each in (plain, model)
    )
    for x, y in kit.batches() * 2:
        own.zero_grad()
        torch.nn.functional.mse_loss(plain(kit.array(x)), kit.array(y)).backward()
        own.step()
    build(model, kit.batches(), driven).train()
    assert_same_bits(kit.weights(model), kit.weights(plain))


@pytest.mark.parametrize("by_epoch", [True, False])
def test_one_cycle_that_would_move_once_an_epoch_draws_a_warning(by_epoch, warnings_logged):
    import torch

    kit = kit_for("torch")
    optimizer = torch.optim.SGD((model := kit.mlp()).parameters(), 0.1)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=2, steps_per_epoch=3)
    options = {"max_epochs": 2, "loss_fn": "mse", "by_epoch": by_epoch}
    nt.Trainer(model, optimizer, cycle, kit.batches(), **options).train()
    assert ["made for 6 steps" in each for each in warnings_logged()] == [True] * by_epoch


def test_parts_in_evaluation_mode_stay_so_unless_they_are_to_be_trained():
    import torch

    kit = kit_for("torch")

    def part():
        return kit.sequential(kit.linear(4, 4), kit.batch_norm(4), kit.dropout(0.5)).eval()

    parts = {"frozen": part().requires_grad_(False), "not held": part(), "pretrained": part()}
    parts |= {"norm": kit.batch_norm(4).eval(), "last": kit.linear(4, 2)}
    model = torch.nn.Sequential(*parts.values())
    held = [p for name, each in parts.items() if name != "not held" for p in each.parameters()]
    trainer = build(model, kit.batches(), torch.optim.SGD(held, 0.1), max_epochs=2)
    trainer.register_hook(hook(after_epoch=lambda t: t.cur_epoch or model.eval()))
    trainer.train()
    training = {name for name, each in parts.items() if any(m.training for m in each.modules())}
    assert training == {"pretrained", "last"}
    assert [bool(model[n][1].running_mean.any()) for n in range(3)] == [False, False, True]


def test_a_mode_that_a_hook_set_lasts_across_a_resume():
    kit = kit_for("torch")
    for epochs in (1, 2):
        trainer = build(kit.mlp(norm=True).eval(), kit.batches(), max_epochs=epochs)
        trainer.register_hook(hook(after_iter=lambda t: t.cur_iter or t.model[1].eval()))
        trainer.train()
    assert (trainer.start_iter, trainer.model[1].num_batches_tracked) == (3, 1)


def test_a_frozen_model_stays_the_users_own():
    import copy
    import pickle

    import torch

    model = kit_for("torch").mlp(norm=True)
    nt.freeze_module(model)
    pickled = pickle.dumps(model)
    assert b"neutral_train" not in pickled
    for twin in (model, pickle.loads(pickled), copy.deepcopy(model)):
        assert twin.train()(torch.rand(8, 4)).shape == (8, 2) and twin[1].eval() is twin[1]
        assert not twin[1].running_mean.any()
    inputs = torch.rand(8, 4)
    if hasattr(torch.jit, "script"):  # The newest PyTorch has dropped it.
        assert torch.equal(torch.jit.script(model)(inputs), model(inputs))


@pytest.mark.parametrize("rule", ["SGD", "Adam"])
def test_a_weight_that_is_a_slice_of_another_trains(rule):
    import torch

    def weights(is_slice):
        model = (kit := kit_for("torch")).mlp()
        wide = torch.cat([model[0].weight.detach()] * 3, 1)
        model[0].weight = torch.nn.Parameter(wide[:, :4] if is_slice else wide[:, :4].clone())
        build(model, kit.batches(), getattr(nt.optim, rule)(0.1)).train(auto_resume=False)
        return kit.weights(model)

    assert_close(weights(True), weights(False), 1e-6)


def test_a_buffer_of_whole_numbers_is_no_statistic_to_watch():
    import torch

    model, plain = (kit := kit_for("torch")).mlp(), kit.mlp()
    model.register_buffer("running_count", torch.tensor(0))
    build(model, kit.batches()).train()
    build(plain, kit.batches(), work_dir="plain").train()
    assert torch.equal(model[0].weight, plain[0].weight)


def test_a_bfloat16_model_takes_numpy_inputs_and_unrounded_targets():
    import torch

    seen, model = [], kit_for("torch").mlp().bfloat16()
    batches = [(np.ones((2, 4)), np.full((2, 2), 257.0))]
    build(model, batches, loss_fn=lambda o, y: seen.append((o.dtype, y[0, 0])) or o.sum()).train()
    assert seen[0] == (torch.bfloat16, 257)
    assert nt.predict(model, batches[0][0]).shape == (2, 2)
