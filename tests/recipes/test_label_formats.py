"""The same boxes in each format, as tools lay them out; or the file and the cause."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

from neutral_train.errors import DataError, UsageError
from neutral_train.recipes.centernet.reading import read_folder
from support.labelled import BOX, image, voc, write

LINE = "1 0.33333333333 0.375 0.33333333333 0.5"  # BOX, in an image of 60 by 40.
LABEL = [4, 5, 60, 40, 1, 1 / 6, 0.125, 0.5, 0.625]
NAMES = "names: [dog, cat]\n"


def read(kind="auto", **options):
    return read_folder(kind, "d", **{"holdout": 0} | options)


def assert_the_box(labelled, classes, name="cat"):
    np.testing.assert_allclose(labelled.boxes, [BOX], atol=1e-4)
    assert classes[labelled.labels[0]] == name
    assert np.asarray(labelled.open())[7:23, 12:28].min() > 200


def assert_clean(data):
    [only] = data.train
    assert_the_box(only, data.classes)


def names(images):
    return [each.source.name for each in images]


@pytest.mark.parametrize(
    ("picture", "label", "listing", "content"),
    [
        ("images/a.jpg", "labels/a.txt", "data.yaml", NAMES),
        ("images/a.jpg", "labels/a.txt", "set.yml", "nc: 2\nnames:\n  1: cat\n  0: no\n"),
        ("images/a_jpg.rf.1.jpg", "labels/a_jpg.rf.1.txt", "data.yaml", NAMES),
        ("a.png", "a.txt", "classes.txt", "dog\r\ncat\r\n\r\n"),
        ("photos/a.jpg", "boxes/a.txt", "obj.names", "\ufeffdog\ncat"),
    ],
)
def test_yolos_layouts(picture, label, listing, content):
    image(f"d/{picture}", orientation=6)
    write(f"d/{label}", f"\n{LINE} \r\n")
    write(f"d/{listing}", content)
    write("d/README.roboflow.txt", "Exported")
    assert_clean(data := read())
    assert data.classes in (["dog", "cat"], ["no", "cat"]) and not data.category_ids


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("1 0.16666667 0.2 0.3 0.125 0.5 0.625", ""),
        (f"{LINE} 0.9 0.9 0.1 0.1", "kpt_shape: [2, 2]"),
    ],
)
def test_a_yolo_polygon_gives_its_box_and_keypoints_are_left_out(line, extra):
    image("d/images/a.jpg"), write("d/labels/a.txt", line), write("d/data.yaml", NAMES + extra)
    assert_clean(read())


def test_yolo_classes_without_a_list_are_the_users_or_their_numbers():
    image("d/a.jpg"), write("d/a.txt", LINE)
    assert read().classes == ["1"]
    assert_clean(read(classes=["dog", "cat"]))


@pytest.mark.parametrize(
    ("layout", "places"),
    [
        ("{split}/{kind}", "train: ../one/images\nval: ../two/images"),
        ("{kind}/{split}", "path: ../datasets/mine\ntrain: images/one\nval: [images/two]"),
        ("{split}/{kind}", "train: C:\\me\\one\\images\nval: /home/me/two/images"),
        ("{kind}/{split}", "train: first.txt\nval: second.txt"),
    ],
)
def test_yolos_splits_and_images_without_objects(layout, places):
    for name, split, text in [
        ("a", "one", LINE),
        ("b", "one", ""),
        ("c", "one", None),
        ("d", "two", LINE),
    ]:
        image(f"d/{layout.format(split=split, kind='images')}/{name}.jpg")
        if text is not None:
            write(f"d/{layout.format(split=split, kind='labels')}/{name}.txt", text)
    write("d/first.txt", "./images/one/a.jpg\n./images/one/b.jpg\n./images/one/c.jpg")
    write("d/second.txt", "./images/two/d.jpg")
    write("d/data.yaml", NAMES + places)
    data = read()
    assert (names(data.train), names(data.val)) == (["a.jpg", "b.jpg", "c.jpg"], ["d.jpg"])
    assert [len(each.boxes) for each in data.train] == [1, 0, 0]


def test_a_yolo_set_that_scores_on_its_training_images_holds_some_out():
    for n in range(20):
        image(f"d/images/all/{n}.jpg"), write(f"d/labels/all/{n}.txt", LINE)
    write("d/data.yaml", NAMES + "train: images/all\nval: images/all")
    data = read(holdout=0.3)
    assert data.val and len({*names(data.train), *names(data.val)}) == len(data.train + data.val)


@pytest.mark.parametrize(
    ("line", "listing", "words"),
    [
        ("1 20 15 20 20", NAMES, "a.txt: line 1 is not in shares"),
        (f"{LINE} 0.9", NAMES, "line 1 has 6 values"),
        ("1,0.3,0.3,0.3,0.5", NAMES, "with spaces between"),
        ("1 0,3 0,3 0,3 0,5", NAMES, "Write decimals with a point"),
        ("2 0.3 0.3 0.3 0.5", NAMES, "is 2, but classes are numbered from 0 to 1"),
        (LINE, "names: {1: dog, 2: cat}", "numbered from 0 with no gap"),
        (LINE, NAMES + "nc: 3", "line 2: nc is not the number of names"),
        (LINE, "names: [cat, cat]", "the same name twice"),
        (LINE, "names: [dog, cat", "data.yaml, line 1: not valid YAML"),
    ],
)
def test_bad_yolo_files(line, listing, words):
    image("d/a.jpg"), write("d/a.txt", line), write("d/data.yaml", listing)
    with pytest.raises(DataError, match=words):
        read()


def shape(points, kind="rectangle", label="cat", **more):
    return {"label": label, "points": points, "shape_type": kind, **more}


@pytest.mark.parametrize(
    "shapes",
    [
        [shape([[30, 25], [10, 5]])],
        [shape([[10, 9], [20, 5], [30, 25]], None)],
        [shape([[20, 15], [26, 23]], "circle")],
        [shape([[10, 5], [12, 9]], group_id=1), shape([[25, 20], [30, 25]], group_id=1)],
        [
            shape([[10, 5], [30, 25]]),
            shape([[1, 1]], "point"),
            shape([[1, 1], [9, 9]], label="__ignore__"),
        ],
    ],
)
def test_labelmes_shapes(shapes):
    image("d/photos/test_1.jpg")
    size = {"imageHeight": 40, "imageWidth": 60}
    write("d/labels/test_1.json", {"shapes": shapes, "imagePath": "..\\photos\\old.jpg", **size})
    assert_clean(read())  # Its name makes no split.


@pytest.mark.parametrize(
    ("shapes", "words"),
    [([shape([[1, 1], [9, 9]], "cuboid")], "is a 'cuboid'"), ([shape([1, 1, 9, 9])], "two points")],
)
def test_bad_labelme_files(shapes, words):
    image("d/a.jpg"), write("d/a.json", {"shapes": shapes})
    with pytest.raises(DataError, match=f"a.json: shape 1 .*{words}"):
        read()


def table(*rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(each.split() for each in rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        table("filename width height class xmin ymin xmax ymax", "a.jpg 60 40 cat 10 5 30 25"),
        "\ufeff" + table("Image Label X-Min X-Max Y-Min Y-Max", "a cat 10 30 5 25", delimiter=";"),
        table("label_name bbox_x bbox_y bbox_width bbox_height image_name", "cat 10 5 20 20 a.jpg"),
        table("path class x_center y_center w h", "a.jpg cat .33333333 .375 .33333333 .5"),
        table("/data/a.jpg 10 5 30 25 cat", "", delimiter="\t"),
    ],
)
def test_tables_of_boxes(text):
    image("d/a.jpg"), write("d/boxes.csv", text), write("d/scores.csv", table("name age", "me 3"))
    assert_clean(read())


def test_a_tables_splits_and_images_without_objects():
    for name in "abc":
        image(f"d/{name}.jpg")
    write(
        "d/all.csv",
        "file,xmin,ymin,xmax,ymax,split\na,10,5,30,25,TRAIN\nb,,,,,train\nc,1,1,9,9,valid",
    )
    data = read()
    assert (names(data.train), names(data.val)) == (["a.jpg", "b.jpg"], ["c.jpg"])
    assert_the_box(data.train[0], data.classes, "object")
    assert not len(data.train[1].boxes)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (["image class x y w h", "a cat 10 5 20 20"], "corner or its centre"),
        (["image animal xmin ymin xmax ymax", "a cat 10 5 30 25"], "no column for the class"),
        (["image class xmin ymin xmax ymax", "a cat 10 5 30"], "line 2: its bottom is missing"),
        (["image class xmin ymin xmax ymax", "a cat 10 5 30 25 5"], "line 2: has more values"),
    ],
)
def test_bad_tables(rows, words):
    image("d/a.jpg"), write("d/boxes.csv", table(*rows))
    with pytest.raises(DataError, match=words):
        read()


def test_mxnets_list():
    image("d/photos/a.jpg"), write("d/pets.names", "dog\ncat")
    write("d/train.lst", "\t".join(map(str, [7, *LABEL, "photos/a.jpg\n"])))
    assert_clean(read())
    write("d/train.lst", "7\t1\tphotos/a.jpg")
    with pytest.raises(DataError, match=r"train\.lst, line 1: its label holds no boxes"):
        read()


@pytest.mark.needs("mxnet")
def test_records_that_mxnet_has_packed():
    from mxnet import recordio

    write("d/classes.txt", "dog\ncat")
    for split, size in (("train", (60, 40)), ("val", (120, 80))):
        image("a.jpg", size)
        records = recordio.MXIndexedRecordIO(f"d/{split}.idx", f"d/{split}.rec", "w")
        header = recordio.IRHeader(0, [*LABEL, -1, -1, -1, -1, -1], 0, 0)
        records.write_idx(0, recordio.pack(header, Path("a.jpg").read_bytes()))
        records.close()
    assert_clean(data := read())
    np.testing.assert_allclose(data.val[0].boxes, [np.multiply(BOX, 2)], atol=1e-4)


def test_a_table_beside_the_labels_that_it_was_made_from_is_not_a_rival():
    voc("d/a"), write("d/test.csv", table("file class xmin ymin xmax ymax", "a dog 1 1 9 9"))
    assert_clean(read())
    assert read("csv", train="all", val="all").classes == ["dog"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("labels.xml", "<annotations><image><box/></image></annotations>", "CVAT's format"),
        ("export.json", '[{"value": {"rectanglelabels": ["cat"]}}]', "Label Studio's format"),
        ("a.txt", "Car" + " 0.5" * 14, "KITTI's format"),
        ("notes.doc", "", r"it has 1 \.jpg.* 1 \.doc files"),
    ],
)
def test_a_layout_that_is_not_read_is_named(name, content, words):
    image("d/a.jpg"), write(f"d/{name}", content)
    with pytest.raises(UsageError, match=f"{words}.*Export them as Pascal VOC, COCO, YOLO"):
        read()


def test_labelmes_export_to_voc_has_drawings_of_the_same_names():
    voc("d/Annotations/a"), image("d/AnnotationsVisualization/a.jpg")
    Path("d/JPEGImages").mkdir()
    Path("d/Annotations/a.jpg").rename("d/JPEGImages/a.jpg")
    [only] = read(background=True).train
    assert only.source.parent.name == "JPEGImages"


def test_a_no_break_space_makes_no_second_class():
    voc("d/a", objects=[("red cell", BOX)]), voc("d/b", objects=[("red\u00a0cell", BOX)])
    assert read().classes == ["red cell"]


def test_a_title_above_a_tables_header_is_named_and_a_padding_nul_is_no_part_of_a_class():
    image("d/a.jpg")
    write("d/t.csv", "My boxes\nfilename,class,xmin,ymin,xmax,ymax\na.jpg,cat,10,5,30,25\n")
    with pytest.raises(UsageError, match="very first row a header"):
        read()
    write("d/a.txt", LINE), write("d/data.yaml", 'nc: "2"\nnames: [dog, "cat\\0"]')
    assert_clean(read())
