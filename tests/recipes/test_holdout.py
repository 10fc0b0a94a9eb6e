"""Which images are held out, and that none of them has been trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.config.yaml_file import Document
from neutral_train.errors import DataError, UsageError
from neutral_train.recipes.centernet import training
from neutral_train.recipes.centernet.evaluation import evaluation_data
from neutral_train.recipes.centernet.reading import read_folder
from neutral_train.recipes.classification import training as classification
from neutral_train.recipes.config import Config
from neutral_train.recipes.holdout import SplitByName, held_out_by_name
from neutral_train.recipes.run import Run
from neutral_train.recipes.saved_model import TaskRecord, open_saved
from support.labelled import BOX, voc_text, write
from support.recipes import read_image_folder


def picture(path, shade):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (60, 40), shade).save(path)


def shades(dataset):
    return {round(float(dataset[n][0].max()) * 255) for n in range(len(dataset))}


def class_folder(numbers):
    for n in numbers:
        picture(f"set/{'ab'[n % 2]}/{n}.png", n)


def labelled(folder, numbers):
    for n in numbers:
        picture(f"{folder}/{n}.png", n)
        write(f"{folder}/{n}.xml", voc_text([("cat", BOX)]))


def numbers_of(images):
    return {int(each.source.stem) for each in images}


def build(task, backend, data, **options):
    values = {"backend": backend, "work_dir": "run", "data": data, "trainer": {"max_iters": 1}}
    words = [f"task={task}", "trainer.eval_period=0"]
    return Run(Config(Document("c", values), words, **options)).trainer


def detector(backend, **data):
    return build("centernet", backend, {"root": "d", "size": [32, 64], **data})


def scored(checkpoint, *overrides):
    return numbers_of(evaluation_data(open_saved(checkpoint, overrides), ["cat"]).val)


def test_a_class_folders_images_keep_their_sides():
    class_folder(range(10, 210))
    before = shades(read_image_folder("set", 4).val)
    class_folder(range(10))
    for n in range(100, 130):
        Path(f"set/{'ab'[n % 2]}/{n}.png").unlink()
    data = read_image_folder("set", 4)
    assert 25 < len(before) < 55
    assert shades(data.val) - set(range(10)) == before - set(range(100, 130))
    assert data.train.classes == ["a", "b"]


def test_a_detectors_images_keep_their_sides():
    labelled("d", range(40))
    before = numbers_of(read_folder("auto", "d").val)
    labelled("d", range(40, 120))
    after = numbers_of(read_folder("auto", "d").val)
    assert before and {n for n in after if n < 40} == before and 12 < len(after) < 36


def test_the_split_never_changes_between_releases():
    names = [Path(f"{n}.png") for n in range(20)]
    assert held_out_by_name(names, [[0]] * 20, 0.2) == {0, 6, 7, 8, 14, 18}


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.sampled_from([0, 0.01, 0.5, 0.99]))
def test_a_small_set_trains_every_class_and_holds_something_out(labels, holdout):
    names = [Path(f"{n}.png") for n in range(len(labels))]
    held = held_out_by_name(names, [[label] for label in labels], holdout)
    assert {label for n, label in enumerate(labels) if n not in held} == set(labels)
    assert bool(held) == (holdout > 0 and len(labels) > len(set(labels)))


def test_a_run_keeps_the_split_that_it_began_with(kit, monkeypatch):
    class_folder(range(40))
    by_name, by_count = (shades(read_image_folder("set", 4, by_name=b).train) for b in (1, 0))
    assert by_name != by_count and len(by_count) == 32

    def trained_on(**options):
        data = {"name": "folder", "root": "set", "size": 4}
        trainer = build("classification", kit.name, data, **options)
        trainer.train(options.get("resume"), auto_resume=not options.get("fresh"))
        return shades(trainer.data_loader.dataset)

    with monkeypatch.context() as without_the_mark:
        without_the_mark.setattr(classification, "splits_by_name", lambda config: False)
        assert trained_on() == by_count
    shutil.copy(nt.read_checkpoint("run").path, "first.safetensors")
    assert trained_on() == by_count
    assert trained_on(fresh=True) == trained_on() == by_name
    assert trained_on(resume="first.safetensors") == by_count


def test_copies_in_class_folders_are_not_scored():
    for name, shade in {"train/a/1": 1, "train/b/2": 2, "val/a/copy": 1, "val/b/2": 3}.items():
        picture(f"set/{name}.png", shade)
    assert shades(read_image_folder("set").val) == {3}
    picture("set/val/b/2.png", 2)
    with pytest.raises(DataError, match="Every held-out image is a copy"):
        read_image_folder("set")


def test_a_detector_is_not_scored_on_listed_or_copied_training_images(kit, capsys):
    labelled("d", range(5))
    shutil.copy("d/0.png", "d/4.png")
    write("d/train.txt", "0\n1\n2")
    write("d/val.txt", "2\n3\n4")
    trainer = detector(kit.name)
    assert trainer.data_loader.dataset.classes == ["cat"]
    assert capsys.readouterr().out.split("images")[1].split()[:2] == ["3", "1"]
    trainer.train()
    assert scored("run") == scored("run", "data.val=all") == {3}
    assert scored("run", "data.val=train") == {0, 1, 2}
    write("d/val.txt", "2")
    with pytest.raises(DataError, match="Every image of 'val' is also a training image"):
        detector(kit.name)


def test_a_checkpoint_holds_no_path_and_still_finds_its_held_out_images(kit):
    labelled("d", range(30))
    held = numbers_of(read_folder("auto", "d", holdout=0.4).val)
    detector(kit.name, holdout=0.4).train()
    file = nt.read_checkpoint("run").path
    assert Path.cwd().name.encode() not in file.read_bytes()
    shutil.copy(file, "shared.safetensors")
    Path("work_dir/superseded").mkdir(parents=True)
    shutil.move("run", run := "work_dir/superseded/1")
    assert main(["evaluate", run, "--json", "scores.json"]) == 0
    assert json.loads(Path("scores.json").read_text())["images"] == len(held)

    shutil.move("d", "moved")
    labelled("d", range(100, 104))  # Other data has taken its place.
    for source in (run, "shared.safetensors"):
        with pytest.raises(UsageError, match=r"data\.root=DIR"):
            scored(source)
    assert scored("shared.safetensors", "data.root=moved") == held
    shutil.copy(f"moved/{min(set(range(30)) - held)}.png", "d/103.png")
    assert scored("shared.safetensors", "data.root=d") == {100, 101, 102}


def test_a_record_of_version_1_is_scored_on_its_own_split(kit, monkeypatch):
    labelled("d", range(20))
    first = {
        "version": 1,
        "model": {"name": "resnet18_v1b", "top_k": 100, "nms": 0.5, "flip_test": True},
        "data": {"name": "auto", "root": str(Path("d").absolute()), "holdout": 0.2, "size": 32},
        "classes": ["cat"],
        "category_ids": {},
    }
    with monkeypatch.context() as as_released:
        as_released.setattr(training, "splits_by_name", lambda config: False)
        as_released.setattr(TaskRecord, "state_dict", lambda self: first)
        detector(kit.name).train()
    assert SplitByName.__name__ not in nt.read_checkpoint("run").hooks
    held = {2, 3, 14, 15}
    assert scored("run") == scored("run", "data.val=all") == held
    assert numbers_of(detector(kit.name).data_loader.dataset.images) == set(range(20)) - held


@pytest.mark.needs("torch")
def test_a_detectors_samples_depend_on_the_global_generators_alone():
    labelled("d", range(3))
    samples = []
    for draws_before in (0, 2):
        dataset = detector("torch", zoom=0.3, shift=0.1, colour=0.2).data_loader.dataset
        for index in range(draws_before):
            dataset[index]
        np.random.seed(0)
        samples.append(dataset[1])
    np.testing.assert_equal(*samples)
