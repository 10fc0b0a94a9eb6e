"""The classification recipe, from a folder to scores, predictions and a picture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import neutral_train as nt
from neutral_train.recipes.augmentation import Augmentation
from neutral_train.recipes.classification.confusion import draw_confusion
from neutral_train.recipes.classification.inputs import prepared
from support import jsonl_points, kit_for
from support.labelled import write
from support.recipes import command, predictor_of

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
QUICK = "model.name=mlp data.size=4 trainer.max_epochs=3 trainer.warmup_t=0 data.batch_size=6"


def photos(root, count=12, seed=0, colours=COLOURS):
    random = np.random.RandomState(seed)
    for name, colour in colours.items():
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for n in range(count):
            pixels = np.uint8(colour + random.randint(-30, 30, (9, 12, 3)))
            Image.fromarray(pixels).save(f"{root}/{name}/{name}{n}.png")


def train(backend, *words):
    settings = [*QUICK.split(), "optimizer.lr=0.01", "data.root=d", "work_dir=run"]
    return command("train", "classification", *settings, *words, "--backend", backend)


def scores(*words):
    assert command("evaluate", *words, "--json", "scores.json") == 0
    return json.loads(Path("scores.json").read_text())


def test_a_checkpoint_alone_names_the_classes_of_new_photos(kit, capsys):
    photos("d")
    assert train(kit.name) == 0
    assert "best.safetensors" in capsys.readouterr().out
    assert Path("run/val_pictures/confusion_matrix.png").exists()
    own = scores("run")
    assert own["checkpoint"].endswith("best.safetensors") and own["images"] < 12
    assert own["accuracy"] == max(value for _, value in jsonl_points("run")["val_accuracy"]) == 1
    shutil.move("run/checkpoints/best.safetensors", "kept")
    assert Path.cwd().name.encode() not in Path("kept").read_bytes()
    assert scores("kept", "data.root=d")["confusions"] == own["confusions"]

    # Two of the classes, one of them mislabelled, and a copy of a training image.
    photos("new", 3, 1, {"red": COLOURS["red"], "green": COLOURS["blue"]})
    for file in Path("d/red").iterdir():
        shutil.copy(file, f"new/red/copy-{file.name}")
    held_out_red = sum(each["count"] for each in own["confusions"] if each["true"] == "red")
    other = scores("kept", "data.root=new")
    assert other["by_class"] == {"green": 0, "red": 1}
    assert other["confusions"] == [
        {"true": "green", "predicted": "blue", "count": 3},
        {"true": "red", "predicted": "red", "count": 3 + held_out_red},
    ]
    assert command("predict", "kept", "new/green", "new/red/red0.png") == 0
    entries = json.loads(Path("predictions/predictions.json").read_text())["images"]
    assert [each["class"] for each in entries] == ["blue"] * 3 + ["red"]
    assert sum(each["score"] for each in (entries[0], *entries[0]["runners_up"])) > 0.999
    assert command("predict", "kept", "new", "--threshold", 0.5) == 2
    photos("new", 1, 1, {"pink": COLOURS["red"]})
    assert command("evaluate", "kept", "data.root=new") == 2
    assert "lacks: pink" in capsys.readouterr().err


def test_a_test_split_chooses_no_checkpoint_and_a_score_is_of_the_averaged_weights(kit):
    photos("d/train")
    photos("d/test", 4, 1)
    assert train(kit.name, "trainer.ema=0.9", "trainer.max_epochs=5") == 0
    assert not Path("run/checkpoints/best.safetensors").exists()
    saved = nt.read_checkpoint("run")
    loaded = kit.weights(predictor_of("run")._classifier.model)["4.bias"]
    np.testing.assert_array_equal(loaded, saved.hooks["EMAHook"]["averages"]["4.bias"])
    assert not np.array_equal(loaded, saved.weights["4.bias"])
    assert scores("run")["split"] == "test"


@pytest.mark.needs("torch")
def test_a_small_set_gets_more_epochs_unless_a_limit_is_given():
    photos("d", 4)
    assert command("init", "classification") == 0 and command("init", "classification") == 2
    words = ["model.name=mlp", "data.root=d", "trainer.min_updates=8", "work_dir=run"]
    for more, expected in ([], (8, 2)), (["trainer.max_epochs=9"], (9, 1)):
        assert command("train", "classification.yaml", *words, *more, "--fresh") == 0
        saved = yaml.safe_load(Path("run/config.yaml").read_text())
        assert (saved["trainer"]["max_epochs"], saved["trainer"]["eval_period"]) == expected
    assert (saved["data"]["name"], saved["data"]["size"]) == ("folder", [64, 64])


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ("np.ones(3), n", None),
        ("[1.0, 2.0], n", "load is list"),
        ("Image.new('RGB', (4, 4)), n", "load is PIL.Image.Image"),
        ("'photo.jpg', n", "load is str"),
        ("np.ones((3, 4, 4), np.uint8), n", "load is an array of uint8"),
        ("np.ones(3), 'ab'[n]", "gives the label 'a'"),
    ],
)
def test_a_users_sample_trains_or_is_refused_by_its_cause(kit, capsys, sample, cause):
    imports = "import numpy as np\nfrom PIL import Image\n"
    write("own.py", f"{imports}def load():\n    return [({sample}) for n in (0, 1, 0, 1)]\n")
    write("c.yaml", "model: {name: mlp}\ndata: {name: 'own.py:load'}\ntrainer: {max_epochs: 1}")
    assert command("train", "c.yaml", "--backend", kit.name) == (2 if cause else 0)
    assert (cause or "") in capsys.readouterr().err


@pytest.mark.needs("torch")
def test_a_checkpoint_runs_no_code(capsys):
    photos("d")
    write(
        "mine.py",
        "from torch import nn\n"
        "def net(num_classes, files=()):\n"
        "    open('ran', 'w').close()\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(48, num_classes))\n",
    )
    assert train("torch", "model.name=mine.py:net", "model.files=[/private/a]") == 0
    assert b"/private" not in Path("run/checkpoints/best.safetensors").read_bytes()
    Path("ran").unlink()
    assert command("predict", "run", "d/red") == 2
    assert "model.name=FILE.py:FUNCTION" in capsys.readouterr().err and not Path("ran").exists()
    assert command("predict", "run", "d/red", "model.name=mine.py:net") == 2
    assert "training: model.files=..." in capsys.readouterr().err
    assert command("predict", "run", "d/red", "model.name=mine.py:net", "model.files=[b]") == 0


@pytest.mark.needs("torch")
def test_a_resume_scores_no_training_image_and_forgets_the_best_of_another_set(capsys):
    photos("d")
    assert train("torch") == 0
    assert train("torch", "data.holdout=0.6", "trainer.max_epochs=4", "--resume", "run") == 2
    assert "images that are now held out" in capsys.readouterr().err
    photos("d/red/odd", 30, 1, {"looks blue": COLOURS["blue"]})
    assert train("torch", "trainer.max_epochs=4", "optimizer.lr=0", "--resume", "run") == 0
    assert nt.read_checkpoint("run/checkpoints/best.safetensors").num_epochs_completed >= 3
    assert scores("run")["accuracy"] < 0.9


@pytest.mark.needs("torch")
def test_other_data_is_matched_by_name_and_our_own_picture_is_no_class():
    photos("d", colours={"red ": COLOURS["red"], "blue": COLOURS["blue"]})
    assert train("torch") == 0
    photos("e/test", 2, 1, {"red": COLOURS["red"]})
    assert scores("run", "data.root=e", "-o", "d/evaluation")["by_class"] == {"red": 1}
    write("e/test/x.lst", "0\t0\tred/red0.png\n")
    assert scores("run", "data.root=e")["confusions"] == [
        {"true": "red", "predicted": "red", "count": 1}
    ]
    assert train("torch") == 0 and predictor_of("run").about == {"classes": ["blue", "red"]}


@pytest.mark.needs("torch")
def test_oversampled_images_are_not_scored_on_their_copies(capsys):
    photos("d")
    for file in list(Path("d").rglob("*.png")):
        for n in range(4):
            shutil.copy(file, file.with_stem(f"{file.stem}-{n}"))
    assert train("torch") == 0
    assert "val_accuracy" not in Path("run/metrics.jsonl").read_text()
    assert command("evaluate", "run") == 2
    assert "a score would be too high" in capsys.readouterr().err


@pytest.mark.needs("torch", "mxnet")
def test_the_resnets_are_twins_that_start_from_gluoncvs_params(capsys):
    kit = kit_for("mxnet")
    from gluoncv.model_zoo import get_model

    stock = get_model("resnet18_v1b")
    stock.initialize()
    nt.predict(stock, np.zeros((1, 3, 32, 32)))
    stock.save_parameters("imagenet.params")
    stock.layer1.save_parameters("part.params")
    photos("d", 3)
    words = ["model.name=resnet18", "data.size=32", "trainer.max_iters=1", "optimizer.lr=0"]
    assert train("torch", *words, "model.backbone=part.params") == 2
    assert "a classifier of the model's kind" in capsys.readouterr().err
    assert train("torch", *words, "model.backbone=imagenet.params", "data.holdout=0") == 0
    name = "layer4.1.conv2.weight"
    np.testing.assert_array_equal(nt.read_checkpoint("run").weights[name], kit.weights(stock)[name])
    photo = Image.open("d/red/red0.png")
    chances = [predictor_of("run", f"backend={b}").probabilities(photo) for b in ("torch", "mxnet")]
    np.testing.assert_allclose(*chances, atol=1e-5)


@pytest.mark.needs("mxnet")
def test_a_saved_graph_is_a_backbone(kit):
    import mxnet as mx

    old = mx.gluon.nn.HybridSequential()
    old.add(mx.gluon.nn.Conv2D(6, 3, prefix="stem_"), mx.gluon.nn.Dense(1000))
    old.initialize()
    old.hybridize()
    old(mx.nd.zeros((1, 3, 4, 4)))
    old.export("old")
    photos("d")
    words = ["model.name=symbol", "model.file=old-symbol.json", "model.output=stem_fwd"]
    assert train("mxnet", *words, "model.mean=0.5", "model.std=0.1") == 0
    assert scores("run", "model.file=old-symbol.json")["accuracy"] == 1


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("kind", ["rec", "lst"])
def test_im2recs_files(kit, kind, capsys):
    from mxnet import recordio

    photos("d/images", 8)
    for split, numbers in ("train", range(6)), ("val", range(6, 8)):
        rows = [(c, f"{name}/{name}{n}.png") for c, name in enumerate(COLOURS) for n in numbers]
        write(f"d/set_{split}.lst", "".join(f"7\t{c:f}\t{path}\n" for c, path in rows))
        if kind == "rec":
            file = recordio.MXRecordIO(f"d/set_{split}.rec", "w")
            for c, path in rows:
                content = Path("d/images", path).read_bytes()
                file.write(recordio.pack(recordio.IRHeader(0, c, 0, 0), content))
            file.close()
    assert train("mxnet") == 0
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["name"] == kind
    assert scores("run")["confusions"] == [{"true": c, "predicted": c, "count": 2} for c in COLOURS]
    assert predictor_of("run").predict(Image.new("RGB", (5, 5), "lime"))["class"] == "green"
    write("d/unused.rec", "")
    assert scores("run", "data.name=lst")["accuracy"] == 1
    write("d/classes.txt", "red\ngreen\nblue\n")
    write("d/set_val.lst", "0\t3\tred/red7.png\n")
    assert train("mxnet", "data.name=lst") == 2
    assert "line 1 is 3, but classes are numbered from 0 to 2" in capsys.readouterr().err


def test_augmentation_moves_a_dot_no_further_than_it_says():
    image = np.zeros((1, 40, 60), np.float32)
    image[0, 9:11, 14:16] = 1  # A quarter of each side from the middle.
    dataset = prepared([(image, 0)], ["a"], None, Augmentation(True, zoom=0.25, shift=0.1))
    np.random.seed(0)
    places = [np.argwhere(dataset[0][0][0] > 0.3).mean(axis=0) + 0.5 for _ in range(200)]
    down, across = (np.array(places) / [40, 60] - 0.5).T
    assert 70 < np.count_nonzero(across > 0) < 130
    for shares in (-down, np.abs(across)):
        assert 0.09 < shares.min() < 0.15 and 0.35 < shares.max() < 0.425


def test_the_confusion_matrix_has_true_classes_in_rows():
    picture = np.asarray(draw_confusion({(0, 1): 5, (1, 1): 5}, {0: "a", 1: "b"}))
    corners = picture[-8 - 128 + 4 :: 64, -8 - 128 + 4 :: 64, 0][:2, :2]
    assert (corners < 128).tolist() == [[False, True], [False, True]]
