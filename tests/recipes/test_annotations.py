"""Pascal VOC and COCO as tools save them: the clean result, or the file and the cause."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from neutral_train.errors import DataError, UsageError
from neutral_train.recipes.centernet.reading import read_folder
from neutral_train.recipes.centernet.report import data_report
from support.labelled import BOX, coco, image, voc, voc_text, write

CLEAN = voc_text()


def read(kind="auto", **options):
    return read_folder(kind, "d", **{"holdout": 0} | options)


def names(images):
    return [each.source.relative_to("d").as_posix() for each in images]


def assert_clean(data, note=None):
    [only] = data.train
    assert (only.boxes.tolist(), only.size) == ([list(BOX)], (40, 60))
    assert data.classes[only.labels[0]] == "cat"
    pixels = np.asarray(only.open())
    assert pixels.shape == (40, 60, 3)
    assert pixels[7:23, 12:28].min() > 200 and pixels[28:, 33:].max() < 60
    assert re.search(note, str(data.notes)) if note else data.notes == {}


@pytest.mark.parametrize(
    ("picture", "file", "options"),
    [
        ("JPEGImages/a.jpg", "Annotations/a.xml", {}),
        ("photos/2024/a.JPG", "labels/A.XML", {}),
        ("a.png", "a.xml", {"mode": "RGBA"}),
        ("a.png", "a.png.xml", {"mode": "P"}),
        ("a.jpeg", "a.xml", {"mode": "L"}),
        ("a.jpg", "a.xml", {"mode": "CMYK"}),
        ("a.rf.12.jpg", "a.rf.12.xml", {}),
        (unicodedata.normalize("NFD", "café 猫.jpg"), "café 猫.xml", {}),
    ],
)
def test_layouts_names_and_kinds_of_image(picture, file, options):
    image(f"d/{picture}", **options)
    write(f"d/{file}", CLEAN)
    write("d/__MACOSX/._a.xml", b"\0\5")
    write("d/settings.json", "{,")
    image("d/SegmentationClass/a.png")
    assert_clean(read())


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CLEAN.encode("utf-8-sig"), None),
        (CLEAN.encode("utf-16"), None),
        ('\r\n<?xml version="1.0"?>' + CLEAN.replace("\n", "\r\n"), None),
        (CLEAN.replace("<annotation>", '<annotation xmlns="urn:a" verified="yes">'), None),
        (voc_text([("\n cat ", ("10.0", " 5 ", "3e1", "25.00"))]), None),
        (voc_text(extra="<part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part>"), None),
        (voc_text(extra="<difficult>Unspecified</difficult>"), None),
        (voc_text(size=None), None),
        (voc_text(size=(0, "")), None),
        (voc_text(filename="C:\\Users\\me\\a.png"), None),
        (voc_text(filename="other.jpg"), r"<filename>.*a\.xml"),
        (voc_text(size=(16, 12)), r"stated size.*a\.xml \(16x12 stated, 60x40 real"),
        (voc_text(size=(40, 60)), "stated size"),
        (voc_text(size=(61, 41)), "stated size"),
        (voc_text([("cat", (30, 25, 10, 5))]), r"swapped.*a\.xml"),
        (voc_text([("cat", BOX), ("cat", (7, 7, 7, 9))]), r"no area.*a\.xml"),
        (voc_text([("cat", (70, 7, 80, 9)), ("cat", BOX)]), r"outside.*a\.xml"),
        (voc_text([("cat", BOX), ("cat", BOX)]), r"twice.*a\.xml"),
    ],
)
def test_voc_as_tools_write_it(content, note):
    image("d/a.jpg")
    write("d/a.xml", content)
    assert_clean(read(), note)


@pytest.mark.parametrize(
    ("declared", "saved_as"),
    [("windows-1252", "cp1252"), ("windows-1252", "utf-8-sig"), ("UTF-16", "utf-16")],
)
def test_accents_survive_a_declared_encoding(declared, saved_as):
    image("d/a.jpg")
    text = f'<?xml version="1.0" encoding="{declared}"?>' + voc_text([("café", BOX)])
    write("d/a.xml", text.encode(saved_as))
    assert read().classes == ["café"]


def test_a_split_list_that_is_not_utf_8_is_named():
    voc("d/a")
    write("d/train.txt", "a\r\n".encode("utf-16"))
    with pytest.raises(DataError, match=r"train\.txt: is not UTF-8 .*Save it as UTF-8"):
        read()


def test_decimals_are_kept_and_a_box_over_the_edge_is_cut():
    voc("d/a", objects=[("猫", (-4, 2.25, 65, 30.5))], extra="<difficult>1</difficult>")
    data = read()
    assert (data.classes, data.train[0].boxes.tolist()) == (["猫"], [[0, 2.25, 60, 30.5]])
    assert data.train[0].difficult.all()
    assert "over the edge was cut to the image: a.xml" in data_report(data, (64, 64))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_image_that_was_labelled_upright(orientation, suffix):
    image(f"d/a.{suffix}", orientation=orientation)
    write("d/a.xml", CLEAN)
    assert_clean(read(), "Turned upright")


@pytest.mark.parametrize("orientation", range(5, 9))
def test_a_turned_image_that_was_labelled_as_stored(orientation):
    from PIL import Image

    image("d/a.png", orientation=orientation)
    stored = Image.open("d/a.png").convert("L")
    write("d/a.xml", voc_text([("cat", stored.getbbox())], size=stored.size))
    assert_clean(read(), "boxes were turned")


LAUGHS = '<!DOCTYPE a [<!ENTITY x "ha"><!ENTITY y "&x;&x;">]>' + CLEAN.replace("cat", "&y;")
OUTSIDE = '<!DOCTYPE a [<!ENTITY x SYSTEM "secret.txt">]>' + CLEAN.replace("cat", "&x;")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not well-formed"),
        (CLEAN[:90], "not well-formed.*line"),
        (LAUGHS, "entities"),
        (OUTSIDE, "entities"),
        (voc_text([("café", BOX)]).encode("latin-1"), "UTF-8"),
        ('<?xml version="1.0" encoding="utf-16"?>' + CLEAN, 'incorrect.*encoding="UTF-8"'),
        (f'<?xml version="1.0" encoding="GBK"?><!-- 猫 -->{CLEAN}'.encode("gbk"), "as UTF-8"),
        ('<?xml version="1.0" encoding="ANSI_"?>' + CLEAN, "unknown encoding.*as UTF-8"),
        (voc_text([("", BOX)]), "object 1 has no <name>"),
        (voc_text([("cat", ("10,5", 5, 30, 25))]), "<xmin> of object 1 is '10,5'.*point"),
        (voc_text([("cat", (10, "nan", 30, 25))]), "<ymin>.*no number"),
        (CLEAN.replace("<xmax>30</xmax>", ""), "<xmax> of object 1 is missing"),
        (CLEAN.replace("<xmax>", "<xmax>1</xmax><xmax>"), "<xmax> 2 times"),
        (CLEAN.replace("bndbox", "robndbox"), "no <bndbox>"),
        (CLEAN.replace("object", "item"), "<bndbox> in <item>"),
        (f"<all>{CLEAN}</all>", "starts with <all>"),
        (voc_text([("cat", (0.1, 0.1, 0.5, 0.6))]), "between 0 and 1"),
        (voc_text([("cat", (100, 50, 300, 250))], size=(600, 400)), "resized"),
        (voc_text([("cat", (5, 2, 15, 12))], size=(30, 20)), "resized.*ignore_stated_size"),
    ],
)
def test_a_bad_voc_file_is_named_and_can_be_left_out(content, cause):
    voc("d/a")
    image("d/b.jpg")
    write("d/b.xml", content)
    with pytest.raises(DataError, match=rf"skip_bad.*\n  b\.xml: .*{cause}"):
        read()
    assert_clean(read(skip_bad=True), rf"Left out.*b\.xml: .*{cause}")
    assert names(read(skip_bad=True, background=True).train) == ["a.jpg"]


def test_every_missing_damaged_or_doubtful_image_is_listed_at_once(monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # As GluonCV sets it.
    for stem in ("cut", "gone", "good", "twice"):
        voc(f"d/{stem}")
    Path("d/gone.jpg").unlink()
    write("d/cut.jpg", Path("d/cut.jpg").read_bytes()[:-60])
    image("d/twice.png")
    with pytest.raises(DataError) as raised:
        read()
    for cause in ("gone.xml: there is no image", "cut.xml: Cannot read", "twice.jpg, twice.png"):
        assert cause in str(raised.value)


def test_images_without_objects_and_without_annotations():
    voc("d/a")
    voc("d/empty", objects=[])
    image("d/unseen.jpg")
    data = read()
    assert [len(each.boxes) for each in data.train] == [1, 0]
    assert "no annotation (see data.background): unseen.jpg" in data_report(data, (64, 64))
    assert names(read(background=True).train) == ["a.jpg", "empty.jpg", "unseen.jpg"]


def test_split_files():
    for stem in ("a", "b", "c d", "e"):
        image(f"d/VOC/JPEGImages/{stem}.jpg")
        write(f"d/VOC/Annotations/{stem}.xml", CLEAN)
    lists = {
        "train": "\ufeffa\r\n\r\nx\r\n",
        "val": "img/b.jpg",
        "trainval": "a\nb",
        "test": "c d ",
    }
    for name, text in {**lists, "cat_train": "a  1\nb -1"}.items():
        write(f"d/VOC/ImageSets/Main/{name}.txt", text)
    usual, tuning = read(), read(train="train")
    assert (usual.split_names, len(usual.train), len(usual.val)) == (("trainval", "test"), 2, 1)
    assert names([*tuning.train, *tuning.val]) == ["VOC/JPEGImages/a.jpg", "VOC/JPEGImages/b.jpg"]
    assert re.search(r"train\.txt: x.*in no split.*e\.jpg", str(usual.notes))
    with pytest.raises(UsageError, match="Did you mean 'test'"):
        read(val="tets")


@pytest.mark.parametrize(
    ("picture", "file"),
    [
        ("{}/1.jpg", "{}/1.xml"),
        ("images/{}/1.jpg", "labels/{}/1.xml"),
        ("{}/img/1.jpg", "{}/ann/1.xml"),
    ],
)
def test_split_folders_whose_files_have_the_same_names(picture, file):
    for split, name in (("train", "cat"), ("valid", "dog")):
        image(f"d/{picture.format(split)}")
        write(f"d/{file.format(split)}", voc_text([(name, BOX)]))
    data = read()
    assert names([*data.train, *data.val]) == [picture.format("train"), picture.format("valid")]
    assert (data.train[0].labels[0], data.val[0].labels[0]) == (0, 1)
    assert "No box to train on for: dog" in data_report(data, (64, 64))


def test_stated_sizes_can_be_ignored():
    voc("d/a", size=(500, 375))
    assert_clean(read(ignore_stated_size=True))


@pytest.mark.parametrize("twin", ["Cat", "\uff43\uff41\uff54"])
def test_classes_that_differ_only_in_case_or_width_need_a_list(twin):
    voc("d/a", objects=[(twin, BOX)])
    with pytest.raises(DataError, match=f"'{twin}', which differs from 'cat' only in case"):
        read(classes=["cat"])
    voc("d/b")
    with pytest.raises(DataError, match=r"list both in data\.classes"):
        read()
    assert [each.labels.tolist() for each in read(classes=["cat", twin]).train] == [[1], [0]]
    assert [each.labels.tolist() for each in read(classes=["cat"]).train] == [[], [0]]


def test_an_upside_down_image_is_not_guessed_at_where_the_tool_ignored_rotations():
    image("d/a.png", orientation=6)
    write("d/a.xml", voc_text([("cat", (5, 30, 25, 50))], size=(40, 60)))
    image("d/b.png", orientation=3)
    write("d/b.xml", CLEAN)
    with pytest.raises(DataError, match=r"b\.xml: other images were labelled without"):
        read()
    assert names(read(skip_bad=True).train) == ["a.png"]


def test_chosen_classes_set_the_order_and_leave_the_rest_out():
    voc("d/a", objects=[("cat", BOX), ("dogs", (1, 1, 9, 9))])
    data = read(classes=["dog", "cat"])
    assert data.train[0].labels.tolist() == [1]
    assert "dogs in a.xml Did you mean 'dog'?" in str(data.notes)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "a.jpg"),
        ({}, "..\\upload\\A.JPG"),
        ({"category_id": "7", "bbox": ["10", 5.0, 20, 20], "iscrowd": False}, "a.png"),
        ({"bbox": [], "segmentation": [[10, 5, 30, 9, 12, 25]]}, "https://example.org/a.jpg"),
    ],
)
def test_coco_as_tools_write_it(changes, name):
    import json

    image("d/images/a.jpg")
    write("d/result.json", json.dumps(coco(name, **changes)).encode("utf-8-sig"))
    assert_clean(read(), None if name.startswith("a.") else "another folder.*images/a.jpg")


@pytest.mark.parametrize(
    "file", ["annotations/instances_{}2017.json", "{}2017/_annotations.coco.json"]
)
@pytest.mark.parametrize("area", [99.5, "99.5"])
def test_coco_splits_gaps_in_ids_crowds_and_images_without_objects(file, area):
    for split, dog_id in (("train", 12), ("val", 3)):  # Each export numbers for itself.
        content = coco("1.jpg", category_id=dog_id, iscrowd=split == "val", area=area)
        content["categories"].insert(0, {"id": dog_id, "name": "dög"})
        content["images"].append({"id": 50, "file_name": "2.jpg"})
        write(f"d/{file.format(split)}", content)
        image(f"d/{split}2017/1.jpg")
        image(f"d/{split}2017/2.jpg")
    write("d/annotations/captions_val2017.json", {"annotations": [{"caption": "A cat."}]})
    data = read()
    assert (data.classes, data.category_ids) == (["cat", "dög"], {"cat": 7, "dög": 12})
    assert names(data.val) == ["val2017/1.jpg", "val2017/2.jpg"]
    assert [each.labels.tolist() for each in (*data.train, *data.val)] == [[1], [], [1], []]
    assert (data.train[0].crowd[0], data.val[0].crowd[0], data.val[0].areas[0]) == (0, 1, 99.5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"images": [', "not valid JSON"),
        ('{"info": "café"}'.encode("cp1252"), "Save it as UTF-8"),
        ('{"annotations": [], "annotations": []}', "'annotations' twice"),
        (coco("a.jpg") | {"categories": {}}, '"categories", as a list'),
        (coco("a.jpg") | {"images": [{"id": 0, "file_name": n} for n in "ab"]}, "have the id 0"),
        (coco("a.jpg", image_id=5), "annotation 1 .*image_id 5"),
        (coco("a.jpg", category_id=0), "category_id 0"),
        (coco("a.jpg", bbox=[1, 2, 3]), r"\[x, y, width, height\]"),
        (coco("a.jpg", bbox=[1, 2, None, 4]), "bbox is missing"),
        (coco("a.jpg", bbox=[1, 2, float("inf"), 4]), "no number"),
        (coco("b.jpg"), r"image 0 \(b\.jpg\): there is no image"),
    ],
)
def test_a_bad_coco_file_is_named(content, cause):
    image("d/a.jpg")
    write("d/x.json", content)
    with pytest.raises(DataError, match=rf"x\.json.*{cause}"):
        read()


def test_folders_with_no_annotations_or_with_both_kinds():
    image("d/a.jpg")
    with pytest.raises(UsageError, match="no labels that can be read"):
        read()
    write("d/a.xml", CLEAN)
    write("d/all.json", coco("a.jpg"))
    with pytest.raises(UsageError, match=r"data\.name=voc"):
        read()
    assert_clean(read("voc"))
    assert_clean(read("coco"))


def test_names_cannot_steer_the_terminal():
    image("d/a.jpg")
    write("d/x.json", coco("a.jpg") | {"categories": [{"id": 7, "name": "\x1b[2Jcat"}]})
    assert "\\x1b[2Jcat" in data_report(read(), (64, 64))


def test_masks_and_namesakes_are_not_taken_for_the_image():
    for name in ("train2017/1.jpg", "annotations/panoptic_train2017/1.png", "annotations/x/1.png"):
        image(f"d/{name}")
    write("d/annotations/all.json", coco("1.jpg"))
    assert names(read().train) == ["train2017/1.jpg"]
    image("d/camera/2.jpg")
    write("d/annotations/all.json", coco("camera/1.jpg"))
    with pytest.raises(DataError, match="only a namesake"):
        read()
    voc("d/masks/worn")
    assert names(read("voc").train) == ["masks/worn.jpg"]


def test_the_frames_of_many_videos_and_lists_of_their_paths():
    frames = [f"video{n}/img/0.jpg" for n in range(25)]
    for n, frame in enumerate(frames):
        image(f"d/{frame}")
        write(f"d/video{n}/labels/0.xml", voc_text([(f"class{n}", BOX)]))
    write("d/train.txt", "\n".join(frames[:20]))
    write("d/val.txt", "\n".join(frames[20:]))
    data = read()
    assert names(data.val) == frames[20:] and data.notes == {}
    assert [data.classes[each.labels[0]] for each in data.train] == [f"class{n}" for n in range(20)]


@pytest.mark.parametrize(
    ("stems", "lists"),
    [
        (["train/a", "valid/b"], {"test.txt": ""}),
        (["train_test_split/train/a", "train_test_split/test/b"], {}),
        (["train_val/a", "test/b"], {}),
        (["a", "b"], {"Main/cat_train.txt": "a.jpg 1", "Main/cat_val.txt": "b.jpg -1"}),
        (["a", "b"], {"Main/Training set.txt": "a", "Main/Validation set.txt": "b"}),
    ],
)
def test_other_ways_to_name_the_splits(stems, lists):
    for stem in stems:
        voc(f"d/{stem}")
    for name, text in lists.items():
        write(f"d/{name}", text)
    data = read()
    assert [names(data.train), names(data.val)] == [[f"{stem}.jpg"] for stem in stems]


def test_a_name_that_divides_nothing_is_no_split():
    image("d/a.jpg")
    write("d/labels_blood-test_2024.json", coco("a.jpg"))
    assert_clean(read())


def test_a_box_slightly_over_the_edge_does_not_turn_the_others():
    image("d/a.jpg", orientation=6)
    write("d/a.xml", voc_text([("cat", (10, 5, 30, 42))]))
    assert read().train[0].boxes.tolist() == [[10, 5, 30, 40]]


def test_a_rotated_box_becomes_the_one_around_it():
    image("d/a.jpg")
    write("d/a.json", coco("a.jpg", bbox=[10, 17, 30, 6], attributes={"rotation": 90}))
    assert read().train[0].boxes.tolist() == [[22, 5, 28, 35]]
