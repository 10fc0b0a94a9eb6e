"""The CenterNet recipe from end to end, in a tiny form."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import neutral_train as nt
from neutral_train.config.yaml_file import read_document
from neutral_train.recipes.centernet import build_model
from neutral_train.recipes.centernet.shapes import generate_shapes
from neutral_train.recipes.config import Config
from neutral_train.recipes.run import Run
from support import ROOT, assert_same_bits, jsonl_points, kit_for, tensorboard_events
from support.labelled import image, voc, voc_text, write
from support.recipes import command, predictor_of

both = pytest.mark.needs("torch", "mxnet")
TINY = "model.backbone=null data.size=[32,64] trainer.warmup_t=0 trainer.checkpoint_period=0"


def train(backend, *words, iters=1, config=ROOT / "examples/centernet.yaml"):
    settings = [
        *TINY.split(),
        f"trainer.max_iters={iters}",
        "trainer.eval_period=0",
        "work_dir=run",
    ]
    return command("train", config, *settings, *words, "--backend", backend)


def stock_model(name="center_net_resnet18_v1b_voc"):
    kit = kit_for("mxnet")
    from gluoncv.model_zoo import get_model

    net = get_model(name, pretrained_base=False)
    net(kit.array(np.zeros((1, 3, 64, 64), "float32")))
    return net


@both
def test_a_run_begun_on_gluon_is_finished_on_pytorch_and_finds_the_objects(capsys):
    shapes = generate_shapes(2)
    for n, each in enumerate(shapes.train):
        objects = zip((shapes.classes[label] for label in each.labels), each.boxes, strict=True)
        write(f"d/{n}.xml", voc_text(objects, size=None))
        each.source.save(f"d/{n}.png")
    words = [
        "data.root=d",
        "data.train=all",
        "data.val=all",
        "data.size=[64,96]",
        "data.flip=false",
        "optimizer.lr=1e-3",
    ]
    words += ["data.shift=0"]
    assert train("mxnet", *words, "schedule.t_max=36", iters=4) == 0
    assert train("torch", *words, iters=36) == 0
    assert "at iteration 4" in Path("run/log_rank0.txt").read_text()
    assert (score := jsonl_points("run")["mAP"][-1][1]) > 0.9
    assert set(tensorboard_events("run/tb_logs").Tags()["images"]) == {"predictions", "heatmaps"}
    assert "Pascal VOC" in Path("run/data_report.txt").read_text()

    shutil.move("run/checkpoints/iter_35.safetensors", "kept")
    shutil.rmtree("run")
    assert (
        command("evaluate", "kept", "data.root=d/", "--backend", "mxnet", "--json", "scores.json")
        == 0
    )
    scores = json.loads(Path("scores.json").read_text())
    assert scores["mAP"] == pytest.approx(score, abs=1e-6) and scores["coco"]["AP50"] > 0.8

    assert scores["split"] == "all, again"

    first = shapes.train[0]
    first.source.resize((576, 432)).save("large.png")
    write("broken.jpg", "no image")
    assert command("predict", "kept", "broken.jpg", "large.png", "--threshold", 0.1) == 2
    assert "broken.jpg" in capsys.readouterr().err
    [entry] = json.loads(Path("predictions/predictions.json").read_text())["images"]
    best = entry["objects"][0]
    nearest = np.abs(first.boxes * 3 - best["box"]).max(axis=1)
    assert nearest.min() < 25 and best["class"] == shapes.classes[first.labels[nearest.argmin()]]
    assert Image.open("predictions/large.boxes.jpg").size == (576, 432)

    voc("other/a")
    assert train("torch", "data.root=other", "--resume", "kept", iters=40) == 2
    assert command("evaluate", "kept", "data.root=other") == 2
    assert "no box of the model's classes" in capsys.readouterr().err


@both
def test_both_backends_start_alike_and_train_in_mixed_precision_with_and_without_objects():
    voc("d/a")
    voc("d/b", objects=[])
    words = ["data.root=d", "data.holdout=0", "data.batch_size=1", "trainer.log_period=1"]
    words.append("data.size=128")  # A BatchNorm over two values would magnify the rounding.
    losses = []
    for backend in ("torch", "mxnet"):
        assert (
            train(
                backend, *words, "trainer.enable_amp=true", "optimizer.lr=1e-6", "--fresh", iters=2
            )
            == 0
        )
        losses.append([value for _, value in jsonl_points("run")["total_loss"]])
        assert "skipped_updates" not in jsonl_points("run")
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.05)


@both
def test_the_shipped_config_gives_the_same_losses_and_maps_on_both_backends():
    words = ["data.count=4", "data.size=[96,128]", "trainer.log_period=1", "optimizer.lr=1e-6"]
    losses, picture = [], generate_shapes(1).val[0].open()
    for backend in ("torch", "mxnet"):
        assert train(backend, *words, "--fresh", config="centernet") == 0
        losses.append([jsonl_points("run")[name][0][1] for name in ("heatmap_loss", "box_loss")])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    found = [
        predictor_of("run", f"backend={b}").detector.maps([picture]) for b in ("torch", "mxnet")
    ]
    for own, other in zip(*found, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4)


@both
@pytest.mark.filterwarnings("ignore:Parameter")
def test_the_twins_are_the_same_model_as_gluoncvs():
    example = np.random.RandomState(0).randn(2, 3, 32, 64).astype("float32")
    gluon, torch = (build_model(list("abc"), backend=name) for name in ("mxnet", "torch"))
    report = nt.parity.compare(gluon, torch, example, steps=0)
    assert report.ok, report


@both
@pytest.mark.filterwarnings("ignore:Parameter")
@pytest.mark.parametrize(
    "name",
    [
        "resnet18_v1b_dcnv2",
        "resnet50_v1b",
        pytest.param("resnet101_v1b_dcnv2", marks=pytest.mark.slow),
    ],
)
def test_the_other_twins_take_gluons_weights_and_give_its_maps(name):
    random = np.random.RandomState(0)
    gluon, torch = (build_model(["a"], name, backend=backend) for backend in ("mxnet", "torch"))
    weights = {}
    for key, parameter in gluon._collect_params_with_prefix().items():
        draw = random.uniform(0.5, 1, parameter.shape) if len(parameter.shape) == 1 else None
        fan_in = np.prod(parameter.shape[1:])
        weights[key] = (
            random.uniform(-2, 2, parameter.shape) / fan_in**0.5 if draw is None else draw
        )
    example = random.randn(1, 3, 64, 96)
    for model in (gluon, torch):
        nt.load_weights(model, weights, strict=True)
    for theirs, ours in zip(nt.predict(gluon, example), nt.predict(torch, example), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    assert theirs.std() > 1e-3


@pytest.mark.needs("mxnet")
@pytest.mark.filterwarnings("ignore:Parameter")
def test_gluoncvs_params_load_with_a_resized_head_and_predict_as_they_are(kit, capsys):
    stock = stock_model()
    stock.save_parameters("voc.params")
    assert train(kit.name, "model.weights=voc.params", "optimizer.lr=0", "data.count=4") == 0
    assert "resized head" in capsys.readouterr().out
    kept = nt.read_checkpoint("run").weights["heads.0.0.weight"]
    assert_same_bits({"": kept}, {"": stock.heads[0][0].weight.data().asnumpy()})
    image("a.png")
    assert command("predict", "voc.params", "a.png") == 2
    assert "data.classes=" in capsys.readouterr().err
    classes = f"data.classes=[{','.join(stock.classes)}]"
    words = [classes, "data.size=64", "--backend", kit.name, "--threshold=0", "--no-draw"]
    assert command("predict", "voc.params", "a.png", *words) == 0
    assert [path.name for path in Path("predictions").iterdir()] == ["predictions.json"]


@pytest.mark.needs("mxnet")
def test_a_classifiers_weights_fill_the_backbone(kit):
    from neutral_train.recipes.centernet.initial_weights import load_backbone

    kit_for("mxnet")
    from gluoncv.model_zoo import get_model

    classifier = get_model("resnet18_v1b")
    classifier.initialize()
    nt.predict(classifier, np.zeros((1, 3, 32, 32)))
    classifier.save_parameters("imagenet.params")
    model = build_model(["a"], backend=kit.name)
    assert load_backbone(model, "imagenet.params") == "Backbone: 100 arrays from imagenet.params"
    loaded = kit.weights(model)["base_network.base_network.7.1.conv2.weight"]
    np.testing.assert_array_equal(loaded, classifier.layer4[1].conv2.weight.data().asnumpy())
    classifier.layer1.save_parameters("part.params")
    with pytest.raises(nt.errors.UsageError, match="ResNet of the model's depth"):
        load_backbone(model, "part.params")


@pytest.mark.parametrize("is_pretrained", [True, False])
def test_the_first_stages_stay_as_they_are_only_if_pretrained(kit, is_pretrained):
    model = build_model(["a"], backend=kit.name)
    nt.export_weights(model.base_network.base_network, "backbone.safetensors")
    words = [*TINY.split(), "data.count=4", "trainer.max_iters=2", f"backend={kit.name}"]
    words += ["model.frozen_stages=2"] + ["model.backbone=backbone.safetensors"] * is_pretrained
    trainer = Run(Config(read_document(ROOT / "examples/centernet.yaml"), words)).trainer
    before = kit.weights(trainer.model)
    trainer.train()
    moved = [
        name for name, now in kit.weights(trainer.model).items() if (now != before[name]).any()
    ]
    layers = {name.split(".")[2] for name in moved if name.startswith("base_network.base_network")}
    assert layers == set("67" if is_pretrained else "014567")


@pytest.mark.needs("torch")
def test_the_transposed_convolutions_start_as_bilinear_enlargements():
    import torch

    from neutral_train.recipes.centernet.initial_weights import initialise

    model = build_model(["a"], backend="torch")
    initialise(model, 0, np.ones((1, 2)))
    layers = [each for each in model.modules() if isinstance(each, torch.nn.ConvTranspose2d)]
    assert len(layers) == 3
    for layer in layers:
        maps = torch.randn(1, layer.in_channels, 4, 5)
        enlarged = torch.nn.functional.interpolate(maps, scale_factor=2, mode="bilinear")
        torch.testing.assert_close(layer(maps)[..., 1:-1, 1:-1], enlarged[..., 1:-1, 1:-1])


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("num_small", "gain"), [(0, 8), (2, 8), (10, 1)])
def test_the_size_layer_starts_wide_only_where_nearly_all_objects_are_large(num_small, gain):
    from neutral_train.recipes.centernet.initial_weights import initialise

    model = build_model(["a"], backend="torch")
    initialise(model, 0, np.array([[16, 16]] * num_small + [[160, 160]] * (100 - num_small)))
    layer = model.heads[1][2]
    assert layer.bias.tolist() == [40, 40]
    assert layer.weight.norm(dim=1).mean().item() == pytest.approx(gain, rel=0.2)


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("metric", "mode"), [("null", "max"), ("total_loss", "min")])
def test_a_plateau_schedule_wants_a_high_score_and_a_low_loss(metric, mode):
    words = [*TINY.split(), "backend=torch", "schedule=Plateau", f"schedule.metric={metric}"]
    config = Config(read_document(ROOT / "examples/centernet.yaml"), [*words, "data.count=4"])
    Run(config)
    assert config.resolved["schedule"]["mode"] == mode


@pytest.mark.needs("torch")
def test_the_first_version_of_the_detectors_record_opens():
    class DetectorRecord(nt.HookBase):
        def state_dict(self):
            return {
                "version": 1,
                "model": {"name": "resnet18_v1b", "top_k": 7, "nms": 0.4, "flip_test": True},
                "data": {"name": "coco", "root": "/gone", "size": [32, 64], "batch_size": 2},
                "classes": ["cat", "dog"],
                "category_ids": {"cat": 3, "dog": 9},
            }

        def load_state_dict(self, state):
            raise AssertionError("The folder was to be empty.")

    model = build_model(["cat", "dog"], backend="torch")
    nt.set_value(model.heads[1][2].bias, 5)
    batches, options = [(np.zeros((2, 3, 32, 32), "float32"),)], {"loss_fn": lambda y: y[1].sum()}
    trainer = nt.Trainer(model, nt.optim.SGD(0.0), None, batches, max_epochs=1, **options)
    trainer.register_hook(DetectorRecord())
    trainer.train()
    saved = predictor_of("work_dir", threshold=0.0)
    assert (saved.detector.classes, saved.detector.settings.top_k) == (["cat", "dog"], 7)
    objects = saved.predict(Image.effect_noise((64, 32), 60).convert("RGB"))["objects"]
    assert objects and all({"cat": 3, "dog": 9}[o["class"]] == o["category_id"] for o in objects)


@pytest.mark.needs("torch")
def test_pytorch_trains_dcnv2_on_a_cpu():
    assert train("torch", "model.name=resnet18_v1b_dcnv2", "data.count=4", iters=2) == 0
    offsets = nt.read_checkpoint("run").weights["base_network.deconv.0.offset_weight"]
    assert np.isfinite(offsets).all() and offsets.any()  # They start at zero.


@pytest.mark.needs("mxnet")
def test_gluon_refuses_dcnv2_on_a_cpu_before_the_first_step(capsys):
    words = ["model.name=center_net_resnet18_v1b_dcnv2_voc", "trainer.device=cpu", "data.count=4"]
    assert train("mxnet", *words) == 2
    assert "--backend torch" in capsys.readouterr().err
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.size=100", "multiples of 32: try [128, 128]"),
        ("data.size=64x64", "[height, width]"),
        ("data.flips=true", "Did you mean 'flip'?"),
        ("data.root=nowhere", "not a folder"),
        ("model.name=resnet34", "resnet18_v1b"),
        ("loss=mse", "region"),
        ("loss.box_weight=2", "size_weight"),
        ("data.paste=0.5", "paste"),
        ("model.frozen_stages=5", "0 to 4"),
        ("task=centrenet", "Did you mean 'centernet'?"),
    ],
)
def test_bad_settings(kit, word, message, capsys):
    assert train(kit.name, word) == 2
    error = capsys.readouterr().err
    assert message in error and word in error


def test_evaluate_and_predict_say_what_they_need(trainer_for, capsys):
    trainer_for().train()
    image("a.png")
    for words, message in [
        (["evaluate", "work_dir"], "no checkpoint of `neutral-train train`"),
        (["evaluate", "."], "no checkpoint in"),
        (["predict", "gone.safetensors", "a.png"], "no checkpoint file"),
        (["predict", "work_dir"], "Name the images"),
        (["predict", "work_dir", "b.png"], "no image at b.png"),
    ]:
        assert command(*words) == 2
        assert message in capsys.readouterr().err


def test_drawings_never_share_a_name_or_get_drawn_on():
    from neutral_train.recipes.prediction import list_images

    for name in ("d/a.jpg", "d/A.png", "d/a-2.jpg", "d/more/a.jpg", "d/a.boxes.jpg", "a.jpg"):
        image(name)
    drawings = list_images(["d", "a.jpg"])
    assert len(drawings) == len({str(name).lower() for name in drawings.values()}) == 5


def test_a_checkpoints_class_rows_go_by_name(kit):
    from neutral_train.recipes.centernet.initial_weights import initialise, load_pretrained

    voc("d/a", objects=[(name, (n, 5, 30, 25)) for n, name in enumerate(["cat", "dog"])])
    assert train(kit.name, "data.root=d") == 0
    saved = nt.read_checkpoint("run")
    for classes in (["dog", "cat"], ["dog"], ["ant", "dog", "cat"], ["ant", "bee"]):
        model = build_model(classes, backend=kit.name)
        initialise(model, 1, np.ones((1, 2)))
        fresh = {key: values.copy() for key, values in kit.weights(model).items()}
        assert ("afresh: ant" in load_pretrained(model, classes, str(saved.path))) == (
            "ant" in classes
        )
        loaded = kit.weights(model)
        for key in ("heads.0.2.weight", "heads.0.2.bias"):
            known = dict(zip(["cat", "dog"], saved.weights[key], strict=True))
            expected = [known.get(name, fresh[key][n]) for n, name in enumerate(classes)]
            np.testing.assert_array_equal(loaded[key], expected)
        np.testing.assert_array_equal(loaded["heads.1.2.bias"], saved.weights["heads.1.2.bias"])


def test_predict_keeps_every_box_above_the_threshold_unless_top_k_is_set(kit):
    assert train(kit.name, "data.count=4") == 0
    Image.effect_noise((192, 192), 60).save("a.png")

    def count(*words):
        settings = ["data.size=192", "model.nms=1", "--threshold=1e-6", "--no-draw"]
        assert command("predict", "run", "a.png", *words, *settings) == 0
        [entry] = json.loads(Path("predictions/predictions.json").read_text())["images"]
        return len(entry["objects"])

    assert count() == count("model.top_k=10000") > 100 >= count("model.top_k=100")


def test_predictions_are_written_as_the_first_release_wrote_them(kit):
    def form(value):
        if isinstance(value, dict):
            return {key: form(each) for key, each in value.items()}
        return list(map(form, value)) if isinstance(value, list) else type(value)

    assert train(kit.name, "data.count=4") == 0
    Image.new("RGB", (64, 32), "red").save("photo.png")
    assert command("predict", "run", "photo.png", "model.top_k=2", "--threshold", 0) == 0
    released, written = (
        json.loads((folder / "predictions.json").read_text())
        for folder in (ROOT / "tests/fixtures/predictions_1", Path("predictions"))
    )
    for each in (released, written):
        del each["images"][0]["objects"][1:]
    assert form(written) == form(released)
    assert written["format_version"] == released["format_version"]


def test_an_earlier_runs_data_report_is_set_aside_with_it(kit):
    assert train(kit.name) == 0
    Path("run/data_report.txt").write_text("The first run's.")
    assert train(kit.name, "--fresh") == 0
    assert Path("run/superseded/1/data_report.txt").read_text() == "The first run's."
    assert Path("run/data_report.txt").read_text() != "The first run's."
