"""The error of a failed step names its cause."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import DataError, UsageError
from support import hook


def failure_of(trainer):
    with pytest.raises(FloatingPointError) as caught:
        trainer.train()
    return str(caught.value)


def with_middle(kit, middle):
    body = kit.sequential(kit.linear(4, 8), middle, kit.relu())
    return kit.module(lambda net, x: net.head(net.body(x)), body=body, head=kit.linear(8, 2))


def test_a_bad_input_is_named_and_saved_for_reproduction(kit, trainer_for):
    batches = kit.batches(4)
    batches[2][0][5, 1] = np.nan
    model = kit.compiled(kit.mlp(norm=True))
    message = failure_of(trainer_for(model, loader=batches, accumulate=2))
    assert "batch[0] has 1 NaN of 32 values, first at [5, 1]" in message
    folder = Path(re.search("weights are in (.*).", message)[1])
    batch, fresh = nt.debug.load_batch(folder / "batch.safetensors"), kit.mlp(norm=True)
    np.testing.assert_equal(batch, batches[2])
    nt.load_weights(fresh, folder / "weights.safetensors", strict=True)
    np.testing.assert_equal(kit.weights(fresh), kit.weights(model))
    assert nt.debug.find_nonfinite(fresh, batch, "mse") in message
    assert nt.debug.find_nonfinite(fresh, batches[0], "mse") is None


def test_a_bad_layer_is_named_even_where_relu_swallows_its_nan(kit, trainer_for):
    model = with_middle(kit, kit.layer(lambda x: x.sqrt()))
    assert "It begins in the layer 'body.1'" in nt.debug.find_nonfinite(
        model, kit.batches()[0], "mse"
    )
    model = kit.sequential(kit.linear(4, 8), kit.layer(lambda x: x.log()), kit.linear(8, 2))
    assert "It begins in the layer '1'" in failure_of(trainer_for(model))


def test_minus_infinity_is_a_mask_or_a_cause_by_what_follows(kit):
    def masked(x):
        return kit.softmax(x + kit.array(np.float32([[-np.inf] + [0] * 7])))

    layers = [kit.linear(4, 8), kit.layer(masked), kit.layer(lambda x: x.log()), kit.linear(8, 2)]
    assert "the layer '2'" in nt.debug.find_nonfinite(
        kit.sequential(*layers), kit.batches()[0], "mse"
    )


def test_code_between_layers_is_named(kit, trainer_for):
    model = kit.module(lambda net, x: net.b(net.a(x).log()), a=kit.linear(4, 8), b=kit.linear(8, 2))
    assert "forward method of the model (Module), after 'a' and before 'b'" in failure_of(
        trainer_for(model)
    )


def test_a_bad_gradient_behind_a_finite_loss_is_named(kit, trainer_for):
    model = kit.sequential(kit.linear(4, 8), kit.layer(lambda x: (x * 0).sqrt()), kit.linear(8, 2))
    assert "It begins in the gradient of the layer '1'" in failure_of(trainer_for(model))


def test_a_bad_loss_term_and_a_bad_gradient_of_the_loss_are_named(kit, trainer_for):
    def loss(output, target):
        return {"fine": output.mean(), "edge": (output * 0).log().mean()}

    assert "It begins in the loss term 'edge'" in failure_of(trainer_for(loss_fn=loss))
    message = failure_of(trainer_for(loss_fn=lambda output, target: (output * 0).sqrt().mean()))
    assert "It begins in the gradient of the loss" in message


def test_a_bad_weight_is_named_in_a_hybridized_net(kit, trainer_for):
    model = kit.compiled(kit.mlp())
    nt.set_value(model[2].bias, np.array([0, np.inf]))
    assert "2.bias has 1 infinite of 2 values" in failure_of(trainer_for(model))


def test_the_replay_draws_the_same_dropout(kit, trainer_for):
    """The layer fails on one mask in 256."""
    seen = []

    def choosy(x):
        seen.append(kit.numpy(x)[0] == 0)
        return x * (np.nan if seen[-1][:4].all() else 1)

    model = kit.sequential(kit.linear(4, 8), kit.dropout(0.25), kit.layer(choosy), kit.linear(8, 2))
    trainer = trainer_for(model, max_iters=5000, seed=0, checkpoint_period=0, log_period=0)
    assert "It begins in the layer '2'" in failure_of(trainer) and trainer.cur_iter > 0
    np.testing.assert_array_equal(seen[-1], seen[-2])


def test_a_fault_that_a_replay_cannot_show_says_so(kit, trainer_for):
    def poison(trainer):
        kit.gradients(trainer.model)["0.weight"][:] = np.nan

    trainer = trainer_for()
    trainer.register_hook(hook(after_backward=poison))
    assert "A replay of the step shows no cause" in failure_of(trainer)


@dataclass
class Sample:
    values: object
    source: object


def test_any_batch_can_be_saved_and_a_damaged_file_is_refused(kit, trainer_for):
    model = kit.module(lambda net, batch: net.layer(batch.values).mean(), layer=kit.linear(1, 1))
    batch = Sample(np.array([[np.inf]]), {"names": np.array(["a"]), "odd": range(2)})
    assert "batch.values has 1 infinite" in failure_of(
        trainer_for(model, loader=[batch], loss_fn=None)
    )
    path = Path("work_dir/nonfinite/iter_0/batch.safetensors")
    assert nt.debug.load_batch(path)["source"] == {"names": ["a"], "odd": "range(0, 2)"}
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(DataError, match="checksum"):
        nt.debug.load_batch(path)


def test_a_layer_on_another_device_is_named(kit, trainer_for):
    model = kit.sequential(kit.linear(4, 8), kit.linear(8, 8), kit.linear(8, 2))
    kit.place(model[2], kit.other_device)
    message = re.escape(f"2.weight, 2.bias is on {kit.other_device}, but the rest of it is on cpu")
    with pytest.raises(RuntimeError, match=message):
        trainer_for(model).train()
    with pytest.raises(UsageError, match=message):
        nt.debug.check_devices(model)


class Opaque:
    def __init__(self, boxes):
        self.boxes = boxes


def test_an_array_that_placement_cannot_reach_is_named(kit, trainer_for):
    stray = nt.to_device(kit.array(np.ones((2, 4), "float32")), kit.other_device)
    model = kit.module(
        lambda net, batch: net.layer(batch["extra"][0].boxes).mean(), layer=kit.linear(4, 1)
    )
    message = re.escape(
        f"batch['extra'][0].boxes is on {kit.other_device}, but the model is on cpu"
    )
    with pytest.raises(RuntimeError, match=message):
        trainer_for(model, loader=[{"extra": [Opaque(stray)]}], loss_fn=None).train()
    assert nt.debug.check_devices(model, kit.array(np.ones(1))) is None
