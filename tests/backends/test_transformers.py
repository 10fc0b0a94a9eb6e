"""Real transformers models, against a plain loop over one large batch."""

import copy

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
    return nt.Trainer(model, optimizer or nt.optim.SGD(0.5), schedule, batches, True, **options)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "masked", "regression"])
def test_padded_batches_accumulate_and_evaluate_as_one(kind):
    import torch

    model, batch = model_and_batch(kind)
    plain, kit = copy.deepcopy(model), kit_for("torch")
    loss = plain(**batch).loss
    loss.backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    parts = [{key: values[n : n + 2] for key, values in batch.items()} for n in range(0, 8, 2)]
    assert nt.evaluate(model, parts, unpack_batch_dict=True) == pytest.approx(
        {"loss": loss.item()}, 1e-5
    )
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
