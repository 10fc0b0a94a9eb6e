import numpy as np
import pytest

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.engine.mixed_precision import LossScale
from neutral_train.errors import UsageError
from support import ROOT, assert_close, assert_same_bits, differ, hook, jsonl_points, rates_used

LOW_TYPES = ["float16", "bfloat16"]


def amp(low_type="float16"):
    return {"enable_amp": True, "amp_dtype": low_type}


def fits_in(low_type, values):
    if low_type == "float16":
        return bool((values.astype("float16") == values).all())
    return not (values.view("uint32") & 0xFFFF).any()


@pytest.mark.parametrize("low_type", LOW_TYPES)
@pytest.mark.parametrize("layer", ["linear", "conv", "deconv"])
@pytest.mark.parametrize("hybridize", [False, True])
def test_outputs_and_gradients_really_are_in_the_low_type(
    kit, trainer_for, low_type, layer, hybridize
):
    model = getattr(kit, layer)(4, 3)
    x = np.random.RandomState(0).randn(*((8, 4) if layer == "linear" else (8, 4, 5, 5)))
    outputs, gradients = [], []

    def loss_fn(output):
        outputs.append(kit.numpy(output))
        return (output * output).mean() / 64

    def probe(trainer):
        gradients.append(kit.numpy(kit.gradients(model)["weight"]) * 2.0**16)  # As when scaled.

    options = {"loader": [(x,)], "loss_fn": loss_fn, "max_iters": 1}
    options["compile"] = hybridize and kit.name == "mxnet"
    mixed = trainer_for(model, nt.optim.SGD(0.0), **options, **amp(low_type))
    full = trainer_for(model, nt.optim.SGD(0.0), **options)  # The same model, in the same process.
    for trainer in (mixed, full):
        trainer.register_hook(hook(after_backward=probe))
        trainer.train(auto_resume=False)
    assert [output.dtype for output in outputs] == [np.float32] * 2  # What the loss is given.
    assert [fits_in(low_type, output) for output in outputs] == [True, False]
    assert [fits_in(low_type, gradient) for gradient in gradients] == [True, False]
    assert fits_in("bfloat16", outputs[0]) == (low_type == "bfloat16")
    assert_close({"output": outputs[0]}, {"output": outputs[1]}, 0.02)
    assert_close({"gradient": gradients[0]}, {"gradient": gradients[1]}, 0.02)
    assert not fits_in(low_type, kit.weights(model)["weight"])


@pytest.mark.parametrize("low_type", LOW_TYPES)
def test_the_digits_are_learnt(kit, low_type):
    """benchmarks/amp_accuracy.py holds the whole runs against float32, which takes minutes."""
    words = [f"trainer.amp_dtype={low_type}", "trainer.enable_amp=true", "trainer.max_epochs=2"]
    words += ["trainer.eval_period=0", "--backend", kit.name, "--work-dir", "work_dir"]
    assert main(["train", str(ROOT / "examples/digits.yaml"), *words]) == 0
    assert jsonl_points()["val_accuracy"][-1][1] >= 0.9


def test_an_overflow_is_skipped_recorded_and_lowers_the_scale(kit, trainer_for, warnings_logged):
    model, history = kit.mlp(norm=True), []
    options = {
        "by_epoch": False,
        "max_iters": 12,
        "loss_fn": lambda o, y: 30 * ((o - y) ** 2).mean(),
    }
    trainer = trainer_for(
        model, nt.optim.SGD(1e-3), nt.schedules.Exponential(0.5), **options, **amp()
    )
    rates, start = rates_used(trainer), kit.weights(model)

    def note(trainer):
        history.append(
            (trainer.metric_storage["loss_scale"].latest, differ(start, kit.weights(model)))
        )

    trainer.register_hook(hook(after_iter=note))
    trainer.train()
    assert history[:2] == [(2**15, False), (2**14, False)]
    assert history[-1] == (2**16 / 2 ** trainer.metric_storage["skipped_updates"].latest, True)
    assert rates == [1e-3 * 0.5**n for n in range(12)]
    assert not [text for text in warnings_logged() if "iteration" in text]


@pytest.mark.parametrize("low_type", LOW_TYPES)
def test_a_forced_overflow_is_survived(kit, trainer_for, low_type):
    def overflow(trainer):
        if trainer.cur_iter == 5:
            nt.set_value(kit.gradients(trainer.model)["0.weight"], np.inf)

    policy = "raise" if low_type == "float16" else "skip"  # bfloat16 has no scale to lower.
    trainer = trainer_for(max_epochs=10, on_nonfinite=policy, **amp(low_type))
    trainer.register_hook(hook(after_backward=overflow))
    trainer.train()
    losses = trainer.metric_storage["total_loss"]
    assert trainer.metric_storage["skipped_updates"].latest >= 1
    assert losses.avg < losses.global_avg


def test_scale_1024_with_clipping_and_accumulation_is_undone_once(kit, trainer_for, monkeypatch):
    monkeypatch.setattr("neutral_train.engine.mixed_precision._FIRST_SCALE", 1024.0)

    def train(**options):
        options |= {"accumulate": 2, "clip_grad_norm": 1.0, "max_iters": 2}
        batches = [(x, 4 * y) for x, y in kit.batches()]
        trainer = trainer_for(optimizer=nt.optim.SGD(1.0), loader=batches, **options)
        trainer.train(auto_resume=False)
        start, end = kit.weights(kit.mlp()), kit.weights(trainer.model)
        return trainer.metric_storage, np.sqrt(sum(((end[n] - start[n]) ** 2).sum() for n in end))

    (scaled, scaled_step), (plain, _) = train(**amp()), train()
    assert scaled["loss_scale"].latest == 1024
    assert scaled["grad_norm"].latest == pytest.approx(plain["grad_norm"].latest, rel=2e-3)
    assert plain["grad_norm"].latest > 2
    assert scaled_step == pytest.approx(1.0, rel=1e-5)


def test_the_scale_rescues_small_gradients(kit, trainer_for):
    model = kit.linear(4, 1)
    nt.set_value(model.bias, 0)
    options = {"max_iters": 1, "loss_fn": lambda output, _: output * 2.0**-28}
    trainer_for(model, nt.optim.SGD(1.0), **options, **amp()).train()
    assert kit.weights(model)["bias"].item() == -(2.0**-28)  # Below float16's smallest number.


def test_a_gradient_that_no_scale_can_fix_raises(trainer_for):
    options = {"max_iters": 40, "loss_fn": lambda output, _: (output * 0).sum().sqrt()}
    with pytest.raises(FloatingPointError, match="At iteration 16, the gradient of"):
        trainer_for(**options, **amp()).train()


def test_the_scale_doubles_after_2000_good_updates_in_a_row():
    scale, values = LossScale(), []
    for good in (1999, 1999, 2000):
        scale.lower()
        for _ in range(good):
            scale.note_success()
        values.append(scale.value)
    assert values == [2**15, 2**14, 2**14]


def test_the_default_type_the_notice_and_evaluation(kit, trainer_for, warnings_logged):
    default, named = trainer_for(enable_amp=True), trainer_for(work_dir="b", **amp("bfloat16"))
    default.train()
    named.train()
    assert_same_bits(kit.weights(default.model), kit.weights(named.model))
    assert ["not faster" in text for text in warnings_logged()] == [True] * 2 * (
        kit.name == "mxnet"
    )
    assert not fits_in("bfloat16", kit.numpy(default.model(kit.array(kit.data()[0]))))


def test_bad_settings(kit, trainer_for):
    with pytest.raises(UsageError, match="Did you mean 'float16'"):
        trainer_for(**amp("float8"))
    with pytest.raises(UsageError, match="needs a float32 model"):
        trainer_for(kit.mlp(dtype="float64"), **amp())
