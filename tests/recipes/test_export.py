"""A recipe's ONNX file against `predict`, and a task from another package."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import neutral_train as nt
from neutral_train.recipes import OnnxGraph
from neutral_train.recipes.centernet import onnx_form
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.settings import InputSettings, ModelSettings
from support import ROOT
from support.labelled import write
from support.recipes import command, predictor_of

pytestmark = [pytest.mark.needs("torch"), pytest.mark.xdist_group("onnx")]


def run_file(path, *images):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    batch = np.stack([np.atleast_3d(np.asarray(each)) for each in images])
    names = [each.name for each in session.get_outputs()]
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    return dict(zip(names, session.run(None, {"images": batch}), strict=True)), about


def noise(height, width, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), "uint8"))


def assert_same_objects(outputs, number, expected):
    own = outputs["image_indices"] == number
    assert len(expected.scores) > 3 and outputs["labels"][own].tolist() == expected.labels.tolist()
    np.testing.assert_allclose(outputs["scores"][own], expected.scores, atol=1e-4)
    np.testing.assert_allclose(outputs["boxes"][own], expected.boxes, 1e-4, 1e-3)


@pytest.mark.parametrize(
    ("flip_test", "shift_test", "is_capped"),
    [(True, False, False), (False, False, True), (True, True, False)],
)
def test_a_detectors_graph_decodes_as_the_detector_does(flip_test, shift_test, is_capped):
    import torch

    class Maps(torch.nn.Conv2d):
        def forward(self, images):
            logits, sizes, offsets = super().forward(images).split(2, dim=1)
            return logits.sigmoid(), 3 + 4 * sizes, offsets

    torch.manual_seed(0)
    settings = ModelSettings(top_k=12, nms=0.3, flip_test=flip_test, shift_test=shift_test)
    detector = Detector(Maps(3, 6, 4, 4), ['a "b"', "猫"], InputSettings([32, 64]), settings)
    onnx_form.write(graph := OnnxGraph(), detector, 0.52, is_capped)
    graph.save(Path("d.onnx"), {})
    for size in [(32, 64), (99, 150), (13, 37), (33, 17)]:
        images = [noise(*size, seed) for seed in range(2)]
        outputs, _ = run_file("d.onnx", *images)
        for number, found in enumerate(detector.detect(images, np.inf if is_capped else 0.52)):
            assert_same_objects(outputs, number, found.select(found.scores >= 0.52))
        assert outputs["names"].tolist() == [detector.classes[n] for n in outputs["labels"]]


@pytest.mark.slow
def test_a_whole_centernet_exports(kit):
    words = ["model.backbone=null", "data.size=64", "data.count=4", "trainer.max_iters=1"]
    assert command("train", "centernet", *words, "work_dir=run", "--backend", kit.name) == 0
    assert command("export", "run", "--threshold", 0.01) == 0
    outputs, about = run_file("model.onnx", image := noise(64, 64))
    expected = predictor_of("run", threshold=0.01).detect(image)
    np.testing.assert_allclose(outputs["scores"][:5], expected.scores[:5], atol=1e-4)
    assert about == {"classes": ["disc", "square", "triangle"], "threshold": 0.01}


def test_a_classifiers_file_gives_predicts_probabilities(kit):
    for n in range(8):
        Path(f"d/{'ab'[n % 2]}").mkdir(parents=True, exist_ok=True)
        noise(9, 9, n).save(f"d/{'ab'[n % 2]}/{n}.png")
    words = ["model.name=cnn", "data.size=[8,12]", "data.root=d", "trainer.max_epochs=1"]
    assert command("train", "classification", *words, "work_dir=run", "--backend", kit.name) == 0
    assert command("export", "run", "-o", "run/checkpoints/best.safetensors") == 2
    assert command("export", "run") == 0
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()
    images = [noise(20, 17, seed) for seed in range(3)]
    outputs, about = run_file("model.onnx", *images)
    predictor = predictor_of("run")
    expected = [predictor.probabilities(each) for each in images]
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)
    assert outputs["names"].tolist() == [predictor.predict(each)["class"] for each in images]
    assert about == {"classes": ["a", "b"]}


def test_the_example_task_is_found_by_its_entry_point(monkeypatch):
    project = ROOT / "examples/counting_task"
    group, point = (project / "pyproject.toml").read_text().replace('"', "").splitlines()[-2:]
    write("site/counting_task-1.dist-info/METADATA", "Name: counting-task\nVersion: 1\n")
    points = f"[{group.removeprefix('[project.entry-points.')}\n{point}\n"
    write("site/counting_task-1.dist-info/entry_points.txt", points)
    monkeypatch.syspath_prepend("site")
    monkeypatch.syspath_prepend(project)
    words = ["data.count=400", "trainer.max_epochs=3", "optimizer.lr=0.05"]
    assert command("train", "counting", *words) == 0
    assert command("evaluate", run := "work_dir/counting-torch", "--json", "scores.json") == 0
    assert json.loads(Path("scores.json").read_text())["error"] < 0.6  # Guessing gives 1.5.
    (image := noise(32, 32).convert("L")).save("a.png")
    assert command("predict", run, "a.png") == command("export", run) == 0
    [entry] = json.loads(Path("predictions/predictions.json").read_text())["images"]
    assert run_file("model.onnx", image)[0]["count"].item() == pytest.approx(entry["count"], 1e-4)


def test_export_onnx_frees_the_batch_axis_and_leaves_the_model_alone(kit):
    import onnxruntime

    model = kit.mlp((4, 5, 3))
    nt.export_onnx(model, np.ones((1, 4)), "deep/m.onnx")
    inputs = np.random.RandomState(0).randn(7, 4).astype("float32")
    [found] = onnxruntime.InferenceSession("deep/m.onnx").run(["output"], {"input": inputs})
    np.testing.assert_allclose(found, nt.predict(model, inputs), atol=1e-6)
    assert getattr(model, "training", True)


def test_export_onnx_takes_names_from_dicts_and_refuses_what_it_cannot_prove():
    import onnx
    import torch

    class Net(torch.nn.Linear):
        noise = 0

        def forward(self, x, scale):
            if self.noise is None and x.sum() > 0:
                x = -x
            return {"y": super().forward(x) * scale + (self.noise or 0) * torch.rand_like(x)}

    model, example = Net(2, 2), {"scale": np.ones((2, 1)), "x": np.ones((2, 2))}
    nt.export_onnx(model, example, "m.onnx")
    graph = onnx.load("m.onnx").graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["scale", "x", "y"]
    for model.noise, words in (1, "another 'y'"), (None, "must not branch"):
        with pytest.raises(nt.errors.ConversionError, match=words):
            nt.export_onnx(model, example, "bad.onnx")
    assert not Path("bad.onnx").exists()
