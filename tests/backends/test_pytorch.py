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
        other.load_checkpoint(auto_resume=True)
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
