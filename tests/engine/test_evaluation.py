from contextlib import nullcontext

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import DataError, UsageError
from support import assert_same_bits


def test_metrics_are_averaged_by_sample_count(kit):
    model, (x, y) = kit.linear(4, 2), kit.data(11)
    weights = kit.weights(model)
    output = x @ weights["weight"].T + weights["bias"]
    loader = nt.data.Loader(nt.data.ArrayDataset(x, y), 5)  # Batches of 5, 5 and 1.
    metrics = {
        "named": "mse",
        "per_sample": lambda out, target: (out - target).abs().mean(axis=1),
        "several": lambda out, target: {"from_numpy": kit.numpy(out).mean()},
    }
    expected = {
        "named": ((output - y) ** 2).mean(),
        "per_sample": np.abs(output - y).mean(),
        "from_numpy": output.mean(),
    }
    assert nt.evaluate(model, loader, metrics) == pytest.approx(expected, rel=1e-5)


def test_accuracy_leaves_out_ignored_labels(kit):
    model = kit.module(lambda self, x: x, layer=kit.linear(1, 1))
    scores = np.eye(3, dtype=np.float32)
    loader = [(scores, np.array([0, 0, -100])), (scores[:2], np.array([0, 1]))]
    assert nt.evaluate(model, loader, "accuracy") == {"accuracy": 0.75}
    one_logit = [(np.array([[2.0], [-1.0]]), np.array([1, 1]))]
    assert nt.evaluate(model, one_logit, ["accuracy"]) == {"accuracy": 0.5}


def test_it_runs_in_evaluation_mode_without_gradients(kit):
    def forward(self, batch):
        return {"training": kit.is_training(self), "recording": kit.is_recording()}

    model = kit.module(forward, layer=kit.linear(1, 1))
    was_training = kit.is_training(model)
    assert nt.evaluate(model, kit.batches()) == {"training": 0.0, "recording": 0.0}
    assert kit.is_training(model) == was_training


def test_bad_input_is_explained(kit):
    with pytest.raises(DataError, match="gave no batch"):
        nt.evaluate(kit.mlp(), [], "mse")
    with pytest.raises(UsageError, match="Did you mean 'accuracy'"):
        nt.evaluate(kit.mlp(), kit.batches(), "acuracy")
    with pytest.raises(UsageError, match="must be numeric"):
        nt.evaluate(kit.mlp(), kit.batches(), lambda output, target: None)


def test_cross_entropy_with_ignored_labels_does_not_depend_on_the_batch_size(kit):
    dataset = nt.data.ArrayDataset(kit.data(4)[0], np.array([0, -100, 1, 1]))
    results = [
        nt.evaluate(kit.mlp(), nt.data.Loader(dataset, n), "cross_entropy") for n in (4, 2, 1)
    ]
    assert results[1:] == [pytest.approx(results[0])] * 2


def test_predict_gives_numpy_outputs_of_evaluation_mode_and_changes_nothing(kit):
    model, (x, _) = kit.mlp(norm=True, dropout=0.5), kit.batches()[0]
    before, whole = kit.weights(model), nt.predict(model, x)
    assert isinstance(whole, np.ndarray) and len(whole) == len(x)
    np.testing.assert_allclose(nt.predict(model, x[:1]), whole[:1], atol=1e-6)
    assert_same_bits(kit.weights(model), before)


def test_two_metrics_that_return_one_key_are_not_blended(kit):
    metrics = {"a": lambda out, y: {"score": 0.0}, "b": lambda out, y: {"score": 1.0}}
    with pytest.raises(UsageError, match="Two metrics return the key 'score'"):
        nt.evaluate(kit.mlp(), kit.batches(), metrics)


def test_one_output_is_a_probability_only_if_the_whole_set_says_so(kit):
    model = kit.module(lambda self, x: x, layer=kit.linear(1, 1))
    within = np.array([[0.1], [0.4], [0.9]]), np.array([0, 0, 1])
    outside = np.array([[-2.0]]), np.array([0])
    assert nt.evaluate(model, [within], "accuracy") == {"accuracy": 1}
    assert nt.evaluate(model, [within, outside], "accuracy") == {"accuracy": 0.5}


def test_an_eval_hook_records_no_gradients_unless_it_asks(kit, trainer_for):
    trainer, x = trainer_for(max_epochs=1), kit.array(kit.data(3)[0])

    def with_gradients():
        with kit.ops.enable_grad() if kit.name == "torch" else nullcontext():
            kit.backward(lambda: trainer.model(x).sum())
        return {"gradient": kit.numpy(kit.gradients(trainer.model)["2.bias"])[0]}

    trainer.register_hook(nt.EvalHook(1, lambda: {"recording": kit.is_recording()}))
    trainer.register_hook(nt.EvalHook(1, with_gradients))
    trainer.train()
    assert [trainer.metric_storage[name].latest for name in ("recording", "gradient")] == [0, 3]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)
def test_a_backward_pass_in_an_eval_hook_is_told_what_to_do(kit, trainer_for):
    trainer, x = trainer_for(), kit.array(kit.data(3)[0])
    trainer.register_hook(nt.EvalHook(1, lambda: trainer.model(x).sum().backward()))
    with pytest.raises(RuntimeError, match=r"with torch\.enable_grad"):
        trainer.train()


def test_a_models_own_scores_stay_beside_its_loss(kit):
    model = kit.layer(lambda x: {"loss": x.mean(), "hit": x[:, 0], "logits": x})
    assert nt.evaluate(model, [np.array([[1.0, 3], [0, 4]])]) == {"loss": 2, "hit": 0.5}
