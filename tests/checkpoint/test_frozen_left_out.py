"""checkpoint_frozen=False."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import neutral_train as nt
from neutral_train.errors import CheckpointError
from support import assert_same_bits, checkpoint_names, hook, kit_for, stop_after

BASE = ["0.bias", "0.weight"]
LAST = "work_dir/checkpoints/epoch_2.safetensors"


def on_base(kit, seed=0):
    base = kit.linear(4, 8, seed=seed)
    nt.freeze_module(base)
    return kit.sequential(base, kit.tanh(), kit.linear(8, 2, seed=2), kit.linear(2, 2, seed=4))


def run(kit, model=None, hooks=(), **options):
    options = {"max_epochs": 3, "loss_fn": "mse", "checkpoint_frozen": False} | options
    model = on_base(kit) if model is None else model
    loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data()), 8)
    trainer = nt.Trainer(model, nt.optim.Adam(0.05), None, loader, **options)
    trainer.register_hooks(hooks)
    trainer.train()
    return trainer


def at(iteration, change):
    return hook(after_iter=lambda t: change(t.model) if t.cur_iter == iteration else None)


CHANGES = {
    "nothing": (list, BASE),
    "thawed": (lambda: [at(3, lambda m: nt.unfreeze_module(m[0]))], []),
    "thawed and frozen again": (
        lambda: [
            at(0, lambda m: nt.unfreeze_module(m[0])),
            at(2, lambda m: nt.freeze_module(m[0])),
        ],
        [],
    ),
    "frozen later": (lambda: [at(2, lambda m: nt.freeze_module(m[2]))], BASE),
    "set": (lambda: [at(2, lambda m: nt.set_value(m[0].bias, 0.5))], ["0.weight"]),
    "loaded": (lambda: [at(5, lambda m: nt.load_weights(m, {"0.bias": np.ones(8)}))], ["0.weight"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_what_stayed_frozen_is_left_out_and_the_resume_is_exact(kit, change):
    hooks, left_out = CHANGES[change]
    run(kit, hooks=[nt.EMAHook(0.9), *hooks()], work_dir="whole", checkpoint_frozen=True)
    for stop in (1, 4, None):
        trainer = run(kit, hooks=[nt.EMAHook(0.9), *hooks(), stop_after(stop)])
    whole, small = nt.read_checkpoint("whole"), nt.read_checkpoint("work_dir")
    assert_same_bits(kit.weights(trainer.model), whole.weights)
    assert (sorted(small.left_out), whole.left_out, trainer.start_iter) == (left_out, [], 5)
    assert [key for key in load_file(LAST) if key.endswith(tuple(left_out))] == []
    averaged = on_base(kit)
    nt.load_weights(averaged, LAST, averaged=True, strict=True)
    assert_same_bits(kit.weights(averaged), whole.hooks["EMAHook"]["averages"])


def test_other_base_weights_are_refused_with_nothing_changed(kit):
    run(kit, hooks=[stop_after(3)])
    other, names = on_base(kit), checkpoint_names()
    weight = kit.weights(other)["0.weight"]
    weight[3, 1] = np.nextafter(weight[3, 1], np.float32(9))
    nt.set_value(other[0].weight, weight)
    before = kit.weights(other)
    with pytest.raises(CheckpointError, match=r"other values for 0\.weight\. First give"):
        run(kit, other)
    with pytest.raises(CheckpointError, match=r"other values for 0\.weight.*read_checkpoint"):
        nt.load_weights(other, "work_dir/checkpoints/iter_3.safetensors")
    assert_same_bits(kit.weights(other), before)
    assert checkpoint_names() == names


def test_a_finished_run_on_another_base_is_set_aside(kit):
    run(kit)
    assert run(kit, on_base(kit, seed=9)).start_iter == 0
    assert nt.read_checkpoint("work_dir/superseded/1").num_epochs_completed == 3


def test_a_part_of_such_a_file_loads_under_other_names(kit):
    trained = run(kit).model
    head = kit.module(None, head=kit.linear(8, 2, seed=7))
    report = nt.load_weights(head, LAST, rename={"2.": "head."})
    assert sorted(report.unused) == [*BASE, "3.bias", "3.weight"]
    assert_same_bits(kit.weights(head.head), kit.weights(trained[2]))


def test_moving_statistics_and_deferred_weights_are_kept(kit):
    def model():
        norm, deferred = kit.batch_norm(4), kit.deferred_linear(8)
        for parameter in nt.get_trainable_parameters(kit.sequential(norm, deferred)):
            setattr(
                parameter,
                *{"torch": ("requires_grad", False), "mxnet": ("grad_req", "null")}[kit.name],
            )
        return kit.sequential(kit.linear(4, 4), norm, deferred, kit.linear(8, 2))

    trained, fresh = kit.weights(run(kit, model()).model), model()
    saved = nt.read_checkpoint(LAST)
    assert {"1.running_mean", "2.weight"} <= saved.weights.keys() and saved.left_out[0][0] == "1"
    assert trained["1.running_mean"].any()
    nt.load_weights(fresh, LAST, strict=True)
    assert_same_bits(kit.weights(fresh), trained)


def test_weights_that_came_from_a_checkpoint_are_never_left_out(kit, warnings_logged):
    run(kit, max_epochs=1, checkpoint_frozen=True)
    trainer = run(kit, on_base(kit, seed=9), max_num_checkpoints=1)
    assert_same_bits(nt.read_checkpoint(LAST).weights, kit.weights(trainer.model))
    assert ["goes on saving them" in text for text in warnings_logged()] == [True]


def test_the_other_backend_verifies_the_base_too(sides):
    def model(kit, seed=0):
        norm = kit.batch_norm(4)
        nt.freeze_module(norm)
        nt.set_value(norm.bias if kit.name == "torch" else norm.beta, seed)
        return kit.sequential(norm, on_base(kit))

    first, second = sides.kits
    run(first, model(first), [nt.EMAHook(0.5), stop_after(4)])
    with pytest.raises(CheckpointError, match=r"other values for 0\.b"):
        run(second, model(second, 1), [nt.EMAHook(0.5)])
    resumed = run(second, model(second), [nt.EMAHook(0.5)])
    whole = first.weights(run(first, model(first), work_dir="whole").model)
    assert (resumed.start_iter, len(nt.read_checkpoint(LAST).left_out)) == (5, 4)
    for name, values in second.weights(resumed.model).items():
        np.testing.assert_allclose(values, whole[name], atol=1e-5)


@pytest.mark.needs("torch")
def test_a_lora_adapter_is_saved_alone_and_resumes_to_the_bit():
    import peft
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    def train(work_dir, stop):
        torch.manual_seed(0)
        base = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=2))
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True))
        batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (3, 2, 8))]
        options = {"max_epochs": 3, "work_dir": work_dir, "checkpoint_frozen": False}
        trainer = nt.Trainer(model, nt.optim.AdamW(0.1), None, batches, True, **options)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        return kit_for("torch").weights(model)

    train("work_dir", 3)
    assert_same_bits(train("work_dir", None), train("whole", None))
    assert ["lora_" in name for name in nt.read_checkpoint(LAST).weights] == [True, True]
