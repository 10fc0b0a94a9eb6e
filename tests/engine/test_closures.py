"""Optimizers that evaluate the loss themselves, or keep unusual state. MXNet has none."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import NonFiniteError, UsageError
from support import assert_close, assert_same_bits, hook, stop_after

pytestmark = [pytest.mark.needs("torch"), pytest.mark.parametrize("kit", ["torch"], indirect=True)]
BOTH = pytest.mark.parametrize("rule", ["LBFGS", "SAM"])


def optimizer_for(rule, model):
    import torch

    from support.sam import SAM

    if rule == "SAM":
        return SAM(model.parameters(), lr=0.1, momentum=0.9)
    return torch.optim.LBFGS(
        model.parameters(), 0.5, 4, history_size=3, line_search_fn="strong_wolfe"
    )


def plain_loop(kit, rule, model, batches, clip=None):
    import torch

    optimizer = optimizer_for(rule, model)
    for number, (inputs, targets) in enumerate(batches):

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(kit.array(inputs)), kit.array(targets))
            loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            return loss

        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * 0.9**number
        if rule == "SAM":
            closure()
        optimizer.step(closure)
    return kit.weights(model)


@pytest.fixture
def build(kit, trainer_for):
    def build(rule, model, batches, *hooks, **options):
        options = {"max_epochs": 2, "by_epoch": False} | options
        schedule = nt.schedules.Exponential(0.9)
        trainer = trainer_for(model, optimizer_for(rule, model), schedule, batches, **options)
        trainer.register_hooks(hooks)
        return trainer

    return build


@pytest.mark.parametrize(("rule", "clip"), [("LBFGS", 0), ("SAM", 0), ("SAM", 0.1)])
def test_it_equals_a_plain_loop_to_the_bit_also_when_resumed(kit, build, rule, clip):
    import torch

    for hooks in ([stop_after(3)], []):
        torch.manual_seed(0)
        model = kit.mlp(norm=True, dropout=0.1)
        (trainer := build(rule, model, kit.batches(), *hooks, clip_grad_norm=clip)).train()
    torch.manual_seed(0)
    expected = plain_loop(kit, rule, kit.mlp(norm=True, dropout=0.1), 2 * kit.batches(), clip)
    assert_same_bits(kit.weights(model), expected)
    assert trainer.start_iter == 4


@BOTH
def test_with_accumulation_the_closure_covers_every_batch(kit, build, rule):
    (inputs, targets), model = kit.data(24, "float64"), kit.mlp(dtype="float64")
    parts = list(zip(np.split(inputs, [5, 16]), np.split(targets, [5, 16]), strict=True))
    build(rule, model, parts, accumulate=3).train()
    expected = plain_loop(kit, rule, kit.mlp(dtype="float64"), [(inputs, targets)] * 2)
    assert_close(kit.weights(model), expected, 1e-9)


@BOTH
@pytest.mark.parametrize("iteration", [0, 2])
def test_a_bad_value_inside_the_step_changes_nothing(kit, build, rule, iteration):
    calls = []

    def spoil(trainer):
        calls.append(trainer.cur_iter)
        if calls[-2:] == [iteration] * 2:
            kit.gradients(model)["0.weight"][:] = np.nan

    model, clean, options = kit.mlp(norm=True), kit.mlp(norm=True), {"max_epochs": 1}
    with pytest.raises(NonFiniteError, match=f"iteration {iteration}, the gradient"):
        build(rule, model, kit.batches(), hook(after_backward=spoil), **options).train()
    assert_same_bits(kit.weights(model), plain_loop(kit, rule, clean, kit.batches()[:iteration]))
    (resumed := build(rule, kit.mlp(norm=True), kit.batches(), **options)).train()
    expected = plain_loop(kit, rule, kit.mlp(norm=True), kit.batches())
    assert_same_bits(kit.weights(resumed.model), expected)
    assert resumed.start_iter == iteration


@pytest.mark.parametrize("is_needed", [False, True])
def test_an_optional_closure_is_given_only_on_demand_and_costs_no_second_pass(
    kit, trainer_for, is_needed
):
    import torch

    class Sign(torch.optim.Optimizer):
        def step(self, closure=None):
            assert (closure is not None) == is_needed
            losses.extend([float(closure())] if is_needed else [])
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.01 * parameter.grad.sign()

    model, passes, losses = kit.mlp(), [], []
    model.register_forward_hook(lambda *_: passes.append(1))
    (trainer := trainer_for(model, Sign(model.parameters(), {"lr": 1}))).train()
    assert len(passes) == 6
    assert sum(losses) == pytest.approx(is_needed * trainer.metric_storage["total_loss"].global_sum)


def test_sam_evaluates_again_after_a_change_too_small_for_a_norm_to_show(kit, trainer_for):
    class Popping(nt.Trainer):
        def compute_loss(self, batch):
            passes.append(self.cur_iter)
            return ((batch.pop("y") - self.model(batch["x"])) ** 2).mean()

    model, passes = kit.mlp((4, 256, 2)).bfloat16(), []
    batches = [{"x": x, "y": y} for x, y in kit.batches()]
    trainer_for(model, optimizer_for("SAM", model), None, batches, Popping, max_epochs=1).train()
    assert passes == [0, 0, 1, 1, 2, 2]


def test_what_cannot_be_evaluated_again_is_refused_with_the_weights_as_they_were(kit, trainer_for):
    class WithoutClosure(nt.Trainer):
        def update(self, optimizer=None, closure=None):
            super().update()

    model = kit.mlp()
    with pytest.raises(UsageError, match=r"self.update\(closure=function\)"):
        trainer_for(model, optimizer_for("SAM", model), kind=WithoutClosure).train()
    both = [optimizer_for("LBFGS", model[0]), kit.native_sgd(model[2], 0.1)]
    with pytest.raises(UsageError, match="cannot share an update"):
        trainer_for(model, both).train()
    assert_same_bits(kit.weights(model), kit.weights(kit.mlp()))


def test_state_that_pytorchs_own_loading_would_spoil_resumes_exactly(kit, trainer_for):
    from collections import deque

    import torch

    class Delayed(torch.optim.Optimizer):
        count = 0

        def step(self):
            self.count += 1
            for parameter in self.param_groups[0]["params"]:
                state = self.state[parameter]
                state.setdefault("queue", deque(maxlen=2)).append(parameter.grad.float())
                state["sum"] = state.get("sum", 0) + state["queue"][0] / self.count
                parameter.data -= 0.01 * state["sum"]

    def train(work_dir, stop=None):
        optimizer = Delayed((model := kit.mlp().bfloat16()).parameters(), {"lr": 1})
        trainer = trainer_for(model, optimizer, work_dir=work_dir)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        return {n: state["sum"].float().numpy() for n, state in enumerate(optimizer.state.values())}

    train("parts", stop=2)
    assert_same_bits(train("parts"), train("whole"))
