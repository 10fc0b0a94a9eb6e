import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import NonFiniteError, UsageError
from support import assert_close, assert_same_bits, jsonl_points, stop_after


def squared_error(model, batch):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


def with_readings(model, batch):
    errors = model(batch[0]) - batch[1]
    readings = {"l1": errors.abs().mean(axis=1), "count": len(errors), "undefined": np.nan}
    return {"loss": (errors**2).mean(axis=1), **readings}


@pytest.mark.parametrize("step_fn", [squared_error, with_readings])
def test_it_accumulates_to_one_large_batch_and_trains_on_the_loss_alone(kit, trainer_for, step_fn):
    model, plain, (x, y) = kit.mlp(), kit.mlp(), kit.data()
    uneven = [(x[:5], y[:5]), (x[5:], y[5:])]
    trainer_for(model, loader=uneven, loss_fn=None, step_fn=step_fn, accumulate=2).train()
    trainer_for(plain, loader=[(x, y)], work_dir="plain").train()
    assert_close(kit.weights(model), kit.weights(plain), 1e-6)


def test_the_other_entries_are_logged(kit, trainer_for):
    batches = kit.batches(1)
    expected = nt.evaluate(kit.mlp(), batches, ["mse", "l1"])
    trainer_for(loader=batches, loss_fn=None, step_fn=with_readings, max_epochs=1).train()
    found = {name: jsonl_points()[name][0][1] for name in ("total_loss", "l1", "count")}
    assert found == pytest.approx({"total_loss": expected["mse"], "l1": expected["l1"], "count": 8})


def test_it_runs_in_mixed_precision(kit, trainer_for):
    weights = []
    for n, options in enumerate([{"enable_amp": True}, {}]):
        trainer = trainer_for(loss_fn=None, step_fn=with_readings, work_dir=str(n), **options)
        trainer.train()
        weights.append(kit.weights(trainer.model))
    assert_close(*weights, 2e-2)
    with pytest.raises(AssertionError):
        assert_close(*weights, 1e-5)


def test_it_gets_the_compiled_model(kit, trainer_for, monkeypatch):
    graphs = []
    if kit.name == "torch":
        real = kit.ops.compile
        backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
        monkeypatch.setattr(kit.ops, "compile", lambda model: real(model, backend=backend))
    model, plain = kit.mlp(), kit.mlp()
    trainer_for(model, loss_fn=None, step_fn=squared_error, compile=True).train()
    trainer_for(plain, work_dir="plain").train()
    assert graphs or model._cached_op
    assert_close(kit.weights(model), kit.weights(plain), 1e-6)


def test_its_code_is_part_of_the_experiment(kit, trainer_for):
    def train(step_fn, stop=None, **options):
        trainer = trainer_for(loss_fn=None, step_fn=step_fn, **options)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        return trainer

    train(squared_error, stop=1)
    with pytest.raises(UsageError, match="loss"):
        train(with_readings)
    resumed, whole = train(squared_error), train(squared_error, work_dir="whole")
    assert resumed.start_iter == 2
    assert_same_bits(kit.weights(resumed.model), kit.weights(whole.model))


@pytest.mark.parametrize(
    ("step_fn", "place"),
    [
        (lambda model, batch: model(batch.pop("x").log()).mean(), "in step_fn, before any layer"),
        (lambda model, batch: model(batch.pop("x")).log().mean(), "in the loss"),
    ],
)
def test_the_debugging_tools_call_it(kit, trainer_for, step_fn, place):
    batches = [{"x": x} for x, _ in kit.batches()]
    trainer = trainer_for(loader=batches, loss_fn=None, step_fn=step_fn)
    assert place in str(nt.debug.diagnose(trainer))
    with pytest.raises(NonFiniteError, match=place):
        trainer.train()
    saved = nt.debug.load_batch("work_dir/nonfinite/iter_0/batch.safetensors")
    assert place in nt.debug.find_nonfinite(trainer.model, saved, step_fn=step_fn)
    assert nt.debug.diagnose(trainer_for(loss_fn=None, step_fn=with_readings)).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": "mse"}, "leave loss_fn out"),
        ({"step_fn": "mse"}, "must be a function"),
        ({"step_fn": lambda m, b: {"error": squared_error(m, b)}}, "only its 'loss'"),
        ({"step_fn": lambda m, b: {"loss": squared_error(m, b), "x": b[0]}}, "'x' of step_fn"),
    ],
)
def test_bad_input_is_explained(trainer_for, options, message):
    with pytest.raises(UsageError, match=message):
        trainer_for(**{"loss_fn": None, "step_fn": squared_error, **options}).train()
