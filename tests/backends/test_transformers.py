"""Real transformers models, against a plain loop over one large batch."""

import copy

import numpy as np
import pytest

import neutral_train as nt
from support import assert_close, kit_for, rates_used, stop_after

pytestmark = pytest.mark.needs("torch")


def model_and_batch(kind):
    import torch
    import transformers as tf

    torch.manual_seed(0)
    tokens, small = torch.randint(3, 20, (8, 6)), {"vocab_size": 20, "pad_token_id": 0}
    labels = tokens.masked_fill(
        torch.arange(6) >= torch.tensor([2, 2, 1, 1, 6, 5, 3, 6])[:, None], -100
    )
    if kind == "gpt2":
        still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=8, n_layer=1, n_head=2, **small, **still))
    elif kind == "llama":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        model = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=1, **sizes, **small))
    elif kind == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = tf.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes, **small)
        model = tf.T5ForConditionalGeneration(config)
    else:
        sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "num_labels": 1}
        still = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
        config = tf.DistilBertConfig(**sizes, **small, **still)
        is_masked = kind == "masked"
        model = (tf.DistilBertForMaskedLM if is_masked else tf.DistilBertForSequenceClassification)(
            config
        )
        labels = labels if is_masked else torch.rand(8)
    return model, {"input_ids": tokens, "labels": labels}


def trainer_of(model, batches, optimizer=None, schedule=None, **options):
    return nt.Trainer(model, optimizer or nt.optim.SGD(0.5), schedule, batches, **options)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "masked", "regression"])
def test_padded_batches_accumulate_and_evaluate_as_one(kind):
    import torch

    model, batch = model_and_batch(kind)
    plain, kit = copy.deepcopy(model), kit_for("torch")
    loss = plain(**batch).loss
    loss.backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    parts = [{key: values[n : n + 2] for key, values in batch.items()} for n in range(0, 8, 2)]
    assert nt.evaluate(model, parts) == pytest.approx({"loss": loss.item()}, 1e-5)
    assert nt.evaluate(model, parts, unpack_batch_dict=True) == nt.evaluate(model, parts)
    trainer_of(model, parts, accumulate=4, max_epochs=1).train()
    for name, values in kit.weights(plain).items():
        assert kit.weights(model)[name] == pytest.approx(values, abs=2e-6), name


def test_a_batch_without_labels_is_explained():
    model, batch = model_and_batch("gpt2")
    with pytest.raises(nt.errors.DataError, match="Put the labels in the batch"):
        trainer_of(model, [{"input_ids": batch["input_ids"]}], max_epochs=1).train()


def test_a_pretrained_model_trains_on_its_own_schedule_and_resumes():
    import torch
    import transformers as tf

    model, batch = model_and_batch("gpt2")
    model.save_pretrained("pretrained")

    def train(work_dir, epochs, stop=None):
        model = type(saved).from_pretrained("pretrained", resid_pdrop=0.1)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        schedule = tf.get_linear_schedule_with_warmup(optimizer, 2, 4 * epochs)
        options = {"max_epochs": epochs, "work_dir": work_dir, "seed": 0}
        trainer = trainer_of(model, [batch] * 4, optimizer, schedule, **options)
        rates = rates_used(trainer)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        assert all(layer.training for layer in model.modules())
        return rates, kit_for("torch").weights(model)

    saved = model
    rates, expected = train("whole", 3)
    assert rates == pytest.approx([0, 0.005, *(0.001 * n for n in range(10, 0, -1))])
    train("parts", 3, stop=5)
    assert_close(train("parts", 3)[1], expected, 0)
    assert len(train("parts", 5)[0]) == 8  # A length that follows the limit is no other experiment.


def ragged(batch):
    """Parts that are each padded to their own length, as a collator gives them."""
    from transformers import BatchEncoding

    batch["attention_mask"] = (batch["labels"] != -100).long()
    cuts = [(slice(0, 2), slice(2)), (slice(2, 4), slice(1)), (slice(4, 8), slice(6))]
    return [BatchEncoding({k: v[cut].contiguous() for k, v in batch.items()}) for cut in cuts]


@pytest.mark.parametrize("kind", ["gpt2", "t5", "masked"])
def test_tokens_are_scored_as_the_models_own_loss_scores_them(kind):
    import torch
    from sklearn.metrics import f1_score
    from torchmetrics.classification import MulticlassF1Score
    from torchmetrics.text import Perplexity

    model, batch = model_and_batch(kind)
    parts = ragged(batch)
    trainer_of(model, parts[2:], nt.optim.Adam(0.05), max_epochs=8).train()  # To get some right.
    output, shift = model.eval()(**batch), int(kind == "gpt2")
    guesses, labels = output.logits.argmax(-1)[:, : 6 - shift], batch["labels"][:, shift:]
    guesses, labels, loss = guesses[labels >= 0], labels[labels >= 0], output.loss.item()

    def own(logits, labels):
        logits, labels = logits[:, : labels.shape[1] - shift], labels[:, shift:]
        return (logits.argmax(-1) == labels)[labels >= 0].float().mean()

    accuracy, loss_object = (guesses == labels).float().mean().item(), torch.nn.CrossEntropyLoss()
    metrics = ["accuracy", "cross_entropy", own, loss_object, MulticlassF1Score(20), Perplexity()]
    f1 = f1_score(labels, guesses, average="macro")
    expected = [accuracy, loss, accuracy, loss, f1, np.exp(loss)]
    assert 0 < accuracy < 1
    assert list(nt.evaluate(model, parts, metrics).values()) == pytest.approx(expected, 1e-5)


def test_a_regression_head_is_scored_against_its_labels():
    from torchmetrics import MeanSquaredError

    model, batch = model_and_batch("regression")
    found = nt.evaluate(model, [batch], ["mse", MeanSquaredError()])
    assert list(found.values()) == pytest.approx([model(**batch).loss.item()] * 2)


def wrapped(model, way):
    import peft
    import torch

    if way == "compiled":
        return torch.compile(model, backend="eager")
    task = "CAUSAL_LM" if way == "lora" else None
    config = peft.LoraConfig(task_type=task, r=2, fan_in_fan_out=True)
    return model if way == "plain" else peft.get_peft_model(model, config)


@pytest.fixture
def without_tracing():
    """The wrapper is what matters here, and tracing a transformer takes long."""
    import torch

    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.usefixtures("without_tracing")
@pytest.mark.parametrize("way", ["plain", "lora", "lora with no task", "compiled"])
def test_every_tool_takes_a_collators_batches(way):
    model, batch = model_and_batch("gpt2")
    parts, expected = ragged(batch), model(**batch)
    net, model = model, wrapped(model, way)
    assert nt.evaluate(model, parts, "cross_entropy") == {
        "cross_entropy": pytest.approx(expected.loss.item())
    }

    found = nt.predict(model, parts)
    assert type(found) is type(expected) and list(found) == ["logits"]
    np.testing.assert_allclose(found.logits[-4:], expected.logits[-4:].detach(), atol=1e-6)
    assert (found.logits[:2, 2:] == -100).all()
    assert nt.predict(model, {"input_ids": batch["input_ids"]}).logits.shape == (8, 6, 20)
    assert nt.debug.summary(model, parts[-1]).output_shapes[-1] == (4, 6, 20)

    trainer = trainer_of(model, parts[::-1], max_epochs=1)
    assert nt.debug.diagnose(trainer, overfit_steps=0).findings == []
    net.transformer.h[0].ln_2.eps = -10.0
    with pytest.raises(nt.errors.NonFiniteError, match=r"begins in the layer '.*h\.0\.ln_2'"):
        trainer.train()


def test_a_tuned_prompt_predicts_the_first_label_too():
    import peft

    model, batch = model_and_batch("gpt2")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model, parts = peft.get_peft_model(model, config), ragged(batch)
    assert nt.evaluate(model, parts) == {"loss": pytest.approx(model(**batch).loss.item())}
    with pytest.raises(nt.errors.DataError, match="do not line up"):
        nt.evaluate(model, parts, "accuracy")


def test_a_step_fn_may_pop_the_labels():
    def step_fn(model, batch):
        labels = batch.pop("labels")
        return model.loss_function(model(**batch).logits, labels, 20)

    weights = []
    for name, function in {"own": step_fn, "plain": None}.items():
        model, batch = model_and_batch("gpt2")
        options = {"step_fn": function, "accumulate": 3, "max_epochs": 2, "work_dir": name}
        trainer_of(model, ragged(batch), **options).train()
        weights.append(kit_for("torch").weights(model))
    assert_close(*weights, 0)


def test_a_language_model_ends_where_transformers_own_trainer_does():
    import torch

    tf = pytest.importorskip("transformers", "5")  # Before, it counted each row's first label.
    model, batch = model_and_batch("gpt2")
    theirs, start = copy.deepcopy(model), kit_for("torch").weights(model)
    theirs.loss_type = "ForCausalLM"  # Else it also counts each row's first label, for GPT-2.
    parts = ragged(batch)
    parts = [parts[0], parts[2], parts[1], parts[0], parts[2]]  # The last window is short.

    class TheirTrainer(tf.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(parts, batch_size=None)

    def optimizers(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return optimizer, tf.get_linear_schedule_with_warmup(optimizer, 1, 6)

    settings = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "max_grad_norm": 1.0}
    arguments = tf.TrainingArguments(
        "theirs", use_cpu=True, save_strategy="no", report_to="none", **settings
    )
    TheirTrainer(theirs, arguments, train_dataset=parts, optimizers=optimizers(theirs)).train()
    options = {"accumulate": 2, "max_epochs": 2, "clip_grad_norm": 1.0}
    trainer_of(model, parts, *optimizers(model), **options).train()
    ours, expected = kit_for("torch").weights(model), kit_for("torch").weights(theirs)
    assert max(np.abs(ours[name] - expected[name]).max() for name in ours) < 1e-5
    assert max(np.abs(ours[name] - start[name]).max() for name in ours) > 1e-2
