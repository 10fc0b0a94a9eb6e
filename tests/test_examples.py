import runpy
import signal
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import neutral_train as nt
from support import ROOT, assert_same_bits, hook, jsonl_points, run, tensorboard_events


def run_example(name, *arguments):
    return run([sys.executable, ROOT / "examples" / name, *arguments]).stdout


@pytest.mark.slow
def test_the_script_for_each_framework_learns(kit):
    output = run_example({"torch": "train_torch.py", "mxnet": "train_gluon.py"}[kit.name])
    assert float(output.split()[-1]) > 0.95


@pytest.mark.slow
def test_the_gan_draws_and_resumes_to_the_bit(kit):
    name = {"torch": "gan.py", "mxnet": "gan_gluon.py"}[kit.name]
    for iters, work_dir in ((40, "whole"), (33, "parts"), (40, "parts")):
        run_example(name, "--iters", iters, "--work-dir", work_dir, "--amp", "float16")
    whole, parts = (load_file(f"{n}/checkpoints/iter_39.safetensors") for n in ("whole", "parts"))
    assert any(key.startswith("optimizer#2/") for key in whole)
    assert_same_bits(parts, whole)
    assert tensorboard_events("whole/tb_logs").Images("samples")[0].width == 8 * 9 - 1


def save_tiny_model(example):
    import transformers as tf

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "was", "dull", "great", "."]
    Path("vocab.txt").write_text("\n".join(words))
    tf.DistilBertTokenizer("vocab.txt").save_pretrained("tiny")
    if example == "lora":
        model = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=10, n_embd=8, n_layer=1, n_head=2))
    else:
        sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
        model = tf.DistilBertModel(tf.DistilBertConfig(vocab_size=10, **sizes))
    model.save_pretrained("tiny")


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("example", "folder", "score"), [("classifier", "model", "f1"), ("lora", "adapter", "val_loss")]
)
def test_fine_tuning_stops_resumes_to_the_bit_and_loads(example, folder, score, monkeypatch):
    import peft
    import transformers as tf

    script = ROOT / "examples" / f"finetune_{example}.py"
    assert len(script.read_text().splitlines()) < 60
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    save_tiny_model(example)
    lines = [f"the {'dull ' * (n % 5)}film was great,{n % 3}\n" for n in range(40)]
    Path("data").write_text("\n".join(["text,label", *lines]))

    def main(work_dir):
        options = ["--model=tiny", "--data=data", "--epochs=2", f"--work-dir={work_dir}"]
        monkeypatch.setattr(sys, "argv", [str(script), *options])
        runpy.run_path(str(script), run_name="__main__")
        return load_file(next(Path(work_dir, folder).glob("*.safetensors")))

    def train_until_a_signal(self, train=nt.Trainer.train):
        self.register_hook(hook(after_update=lambda _: signal.raise_signal(signal.SIGTERM)))
        train(self)

    with monkeypatch.context() as patch, pytest.raises(nt.errors.TrainingInterrupted):
        patch.setattr(nt.Trainer, "train", train_until_a_signal)
        main("parts")
    assert_same_bits(main("parts"), main("whole"))
    assert len(jsonl_points("parts")[score]) == 2
    if example == "lora":
        model = peft.PeftModel.from_pretrained(
            tf.GPT2LMHeadModel.from_pretrained("tiny"), "parts/adapter"
        )
        assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    else:
        model = tf.AutoModelForSequenceClassification.from_pretrained("parts/model")
        assert model.config.id2label == {0: "0", 1: "1", 2: "2"}
