import shutil
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file

from neutral_train.cli import main
from support import ROOT, assert_same_bits, checkpoint_names, jsonl_points

QUICK = """\
model:
  name: mlp
  hidden: 32
data:
  name: digits
  batch_size: 128
optimizer:
  name: adam
  lr: 1e-2
schedule: cosine
trainer:
  max_epochs: 2
"""


@pytest.fixture(autouse=True)
def quick_config(in_empty_folder):
    Path("quick.yaml").write_text(QUICK)


def train(*words):
    return main(["train", *map(str, words)])


def weights_in(work_dir, name="epoch_1"):
    arrays = load_file(f"{work_dir}/checkpoints/{name}.safetensors")
    return {key: array for key, array in arrays.items() if key.startswith("model/")}


def test_the_shipped_config_learns_the_digits(kit, capsys):
    assert train(ROOT / "examples/digits.yaml", "--backend", kit.name) == 0
    assert jsonl_points(f"work_dir/digits-{kit.name}")["val_accuracy"][-1][1] >= 0.97
    assert "Held-out accuracy: 9" in capsys.readouterr().out


def test_the_saved_config_holds_overrides_and_defaults_and_repeats_the_run(kit):
    words = ["optimizer.lr=5e-3", "--backend", kit.name, "model.dropout=0.5", "--work-dir", "2024"]
    assert train("quick.yaml", *words) == 0
    saved = yaml.safe_load(Path("2024/config.yaml").read_text())
    assert (saved["version"], saved["backend"], saved["schedule"]["t_max"]) == (1, kit.name, 2)
    assert (saved["optimizer"]["lr"], saved["optimizer"]["eps"]) == (0.005, 1e-8)
    assert train("2024/config.yaml", "--work-dir", "again") == 0
    assert_same_bits(weights_in("again"), weights_in("2024"))


def test_a_second_command_continues_and_keeps_the_first_config(kit, capsys):
    words = ["quick.yaml", "--backend", kit.name, "--work-dir", "run"]
    train(*words)
    assert train(*words, "trainer.max_epochs=3") == 0
    output = capsys.readouterr().out
    assert output.count("Epoch: [0]") == output.count("Epoch: [2]") == 1
    assert "max_epochs: 2" in Path("run/config.1.yaml").read_text()
    assert train(*words, "model.hidden=8", "trainer.max_epochs=4") == 2
    assert "shapes differ for 1.weight" in capsys.readouterr().err
    assert train(*words, "optimizer.lr=0.5", "trainer.max_epochs=4") == 2
    assert "the learning rate was 0.01 and is now 0.5" in capsys.readouterr().err
    assert "lr: 0.01" in Path("run/config.yaml").read_text()
    assert train(*words, "optimizer.lr=0.02", "trainer.max_epochs=4", "--resume", "run") == 0
    assert "Epoch: [2]" not in capsys.readouterr().out


@pytest.mark.parametrize("more", [["optimizer.lr=0"], ["--fresh", "optimizer.lr=0"]], ids=str)
def test_another_experiment_sets_the_finished_one_aside(kit, more):
    words = ["quick.yaml", "--backend", kit.name, "--work-dir", "run"]
    train(*words)
    before = weights_in("run"), jsonl_points("run"), Path("run/config.yaml").read_text()
    assert train(*words, *more) == 0
    assert jsonl_points("run")["val_accuracy"][-1][1] < 0.3
    assert_same_bits(weights_in("run/superseded/1"), before[0])
    assert jsonl_points("run/superseded/1") == before[1]
    assert Path("run/superseded/1/config.yaml").read_text() == before[2]
    assert main(["inspect", "run/superseded/1/checkpoints/epoch_1.safetensors"]) == 0


def test_a_config_names_its_loggers(kit):
    loggers = "trainer.loggers=[csv, {name: csv, path: own.csv}]"
    assert train("quick.yaml", loggers, "--backend", kit.name, "--work-dir", "run") == 0
    assert "val_accuracy" in Path("own.csv").read_text() == Path("run/metrics.csv").read_text()
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert saved["trainer"]["loggers"] == ["csv", {"name": "csv", "path": "own.csv"}]
    assert [path.name for path in Path("run").glob("*.yaml")] == ["config.yaml"]


def test_max_iters_replaces_the_files_epochs(kit):
    train("quick.yaml", "trainer.max_iters=15", "--backend", kit.name, "--work-dir", "run")
    assert checkpoint_names("run")[1:] == ["iter_11.safetensors", "iter_14.safetensors"]
    assert jsonl_points("run")["lr"][-1][1] < 2e-4  # The cosine spans the run.


def test_a_users_own_model_data_and_loss(kit, capsys):
    Path("project").mkdir()
    Path("project/mine.py").write_text(
        "import numpy as np, support\n"
        "def net(num_classes, backend, width=3):\n"
        "    return support.kit_for(backend).mlp((4, width, num_classes))\n"
        "def data(count):\n"
        "    samples = [(x, int(x.argmax())) for x in np.random.rand(count, 4)]\n"
        "    return samples[10:], samples[:10]\n"
        "def loss(output, labels):\n"
        "    return (output * output).mean()\n"
    )
    Path("project/own.yaml").write_text(
        "model: {name: {torch: 'mine.py:net', mxnet: 'mine.py:net'}, width: 5}\n"
        "data: {name: 'mine.py:data', count: 40}\nloss: mine.py:loss\ntrainer: {max_epochs: 2}\n"
    )
    assert train("project/own.yaml", "--backend", kit.name, "--work-dir", "run") == 0
    assert weights_in("run")["model/2.weight"].shape == (4, 5)
    assert train("run/config.yaml", "--work-dir", "again") == 0
    assert_same_bits(weights_in("again"), weights_in("run"))
    assert train("project/own.yaml", "--backend", kit.name, "model.name=mine.py:nett") == 2
    assert "Did you mean 'net'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("optimizer:", "optimiser:", "line 7: unknown key 'optimiser'. Did you mean 'optimizer'?"),
        ("batch_size", "batchsize", "line 6: unknown key 'batchsize' in data. Did you mean"),
        ("hidden", "hiden", "line 3: unknown key 'hiden' in model. Did you mean 'hidden'?"),
        ("max_epochs", "epochs", "line 12: unknown key 'epochs' in trainer. Did you mean"),
        ("adam", "adma", "line 8: name must be one of"),
        ("1e-2", "0,01", "line 9: lr must be a number of at least 0, not '0,01'. Write decimals"),
        ("epochs: 2", "epochs: 2.5", "line 12: max_epochs must be a whole number"),
        ("epochs: 2", "epochs:2", "line 11: trainer must hold `key: value` lines"),
        ("cosine", "step", "line 10: schedule needs the key 'step_size'"),
        ("digits", "idx", "line 4: data needs the key 'root'"),
        ("mlp", "no.such:model", "line 2: there is no module 'no.such'"),
        ("model:", "version: 2\nmodel:", "line 1: this config has version 2"),
    ],
)
def test_a_bad_config_gives_the_file_the_line_and_a_fix(kit, capsys, old, new, message):
    Path("quick.yaml").write_text(QUICK.replace(old, new))
    assert train("quick.yaml", "--backend", kit.name) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert f"quick.yaml, {message}" in line
    assert not Path("work_dir").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("optimizer.lrr=1", "In the override optimizer.lrr=1: unknown key 'lrr' in optimizer"),
        ("optimiser.lr=1", "In the override optimiser.lr=1: unknown key 'optimiser'"),
        ("data.batch_size=0", "In the override data.batch_size=0: batch_size must be"),
        ("trainer.loggers=cvs", "In the override trainer.loggers=cvs: loggers: name must be"),
        ("seed", "An override looks like"),
        ("--backend=pytorch", "Did you mean 'torch'?"),
    ],
)
def test_a_bad_override_is_quoted(kit, capsys, word, message):
    assert train("quick.yaml", "--backend", kit.name, word) == 2
    assert message in capsys.readouterr().err


def test_an_empty_config_is_refused(capsys):
    Path("empty.yaml").touch()
    assert train("empty.yaml") == 2
    assert "empty.yaml holds no settings" in capsys.readouterr().err


def test_periods_in_epochs_do_not_become_periods_in_iterations(kit):
    Path("quick.yaml").write_text(f"{QUICK}  eval_period: 1\n  checkpoint_period: 1\n")
    assert (
        train("quick.yaml", "--backend", kit.name, "--work-dir", "run", "trainer.max_iters=4") == 0
    )
    assert checkpoint_names("run") == ["best.safetensors", "iter_3.safetensors"]
    assert [at for at, _ in jsonl_points("run")["val_accuracy"]] == [3]


def test_a_users_file_does_not_replace_the_package_of_its_name(monkeypatch):
    from neutral_train.recipes.user_code import import_callable

    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    Path("twins").mkdir()
    Path("twins/colorsys.py").write_text("import colorsys\nbuild = lambda: colorsys.ONE_THIRD")
    assert import_callable("twins/colorsys.py:build", Path())() == 1 / 3


def test_a_run_of_the_first_release_goes_on_from_its_saved_config(kit):
    shutil.copytree(ROOT / "tests/fixtures/config_1/run", "run")
    assert train("run/config.yaml", "--backend", kit.name) == 0
    assert "at iteration 45" in Path("run/log_rank0.txt").read_text()
    assert [at for at, _ in jsonl_points("run")["val_accuracy"]] == [89]
    assert main(["evaluate", "run"]) == 0
