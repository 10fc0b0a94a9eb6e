import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from neutral_train.cli import main
from neutral_train.errors import DataError
from neutral_train.recipes.classification.digits import read_digits
from neutral_train.recipes.classification.idx import read_idx, read_idx_folder
from neutral_train.recipes.classification.image_files import read_image
from neutral_train.recipes.classification.labelled_data import from_user
from support import ROOT, jsonl_points
from support.recipes import read_image_folder


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_pair(prefix, labels, pack=bytes, suffix=""):
    labels = np.array(labels)
    images = np.broadcast_to(labels[:, None, None] * 51, (len(labels), 4, 5))
    Path(f"{prefix}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(images)))
    Path(f"{prefix}-labels.idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(labels)))


def labels_of(dataset):
    return [int(dataset[index][1]) for index in range(len(dataset))]


def test_the_digits_split_shares_no_image():
    data = read_digits()
    train, val = ({image.tobytes() for image in part[:][0]} for part in (data.train, data.val))
    assert (len(train), len(val), len(train & val)) == (1438, 359, 0)


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_train_and_test_files(pack, suffix):
    write_pair("train", [0, 5, 2], pack, suffix)
    write_pair("t10k", [1], pack, suffix)
    data = read_idx_folder(".")
    assert (labels_of(data.train), labels_of(data.val)) == ([0, 5, 2], [1])
    assert (data.input_shape, data.num_classes) == ((1, 4, 5), 6)
    np.testing.assert_array_equal(data.train[1][0], np.ones((1, 4, 5)))


def test_one_idx_pair_holds_out_its_end_unless_it_is_sorted():
    write_pair("t10k", [0, 1, 2, 3, 4] * 2)
    assert labels_of(read_idx_folder(".").val) == [3, 4]
    for order in ([0, 1], [2, 0, 1]):
        write_pair("t10k", np.repeat(order, 5))
        assert labels_of(read_idx_folder(".").val) == order


@given(st.integers(0, 75), st.booleans())
def test_a_cut_idx_file_is_named(length, packed):
    content = idx_bytes(np.random.RandomState(0).randint(0, 255, (3, 4, 5)))
    Path("cut").write_bytes((gzip.compress(content) if packed else content)[:length])
    with pytest.raises(DataError, match="cut"):
        read_idx(Path("cut"))


def test_idx_files_that_do_not_pair_are_named():
    write_pair("train", [0, 1])
    Path("train-labels.idx1-ubyte").write_bytes(idx_bytes(np.zeros(3)))
    with pytest.raises(DataError, match="has 3 labels"):
        read_idx_folder(".")
    Path("train-labels.idx1-ubyte").unlink()
    with pytest.raises(DataError, match="no matching labels file"):
        read_idx_folder(".")


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return Path(path)


def test_images_are_read_as_a_viewer_shows_them():
    grey = np.array([[0, 60, 120], [180, 240, 255]], np.uint8)
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    clear = np.dstack([np.where(grey == 255, 0, grey)] * 3 + [np.where(grey == 255, 0, 255)])
    files = [
        save("grey.png", image),
        save("colour.BMP", image.convert("RGB")),
        save("palette.gif", image.convert("P")),
        save("deep.png", Image.fromarray(grey.astype(np.uint16) * 257)),
        save("clear.png", Image.fromarray(clear.astype(np.uint8))),
        save("turned.png", image.transpose(Image.Transpose.ROTATE_90), exif=turned),
    ]
    for path in files:
        np.testing.assert_array_equal(read_image(path, (2, 3), 3), [grey] * 3, err_msg=str(path))


def write_classes(root, names, count):
    for shade, name in enumerate(names):
        for number in range(count):
            save(f"{root}/{name}/{number}.JPG", Image.new("L", (9, 7 + number), 200 * shade))


def test_class_folders_with_clutter(warnings_logged):
    write_classes("set", ["car", "train"], 5)
    save("set/.thumbnails/0.png", Image.new("L", (1, 1)))
    for clutter in ("set/car/._0.JPG", "set/car/Thumbs.db", "set/car/notes.txt"):
        Path(clutter).write_text("not an image")
    data = read_image_folder("set", size=[4, 6], channels=1)
    assert (data.train.classes, data.input_shape) == (["car", "train"], (1, 4, 6))
    assert sorted(labels_of(data.train) + labels_of(data.val)) == [0] * 5 + [1] * 5
    assert [text.endswith("car/notes.txt.") for text in warnings_logged()] == [True]


def test_split_folders_take_their_labels_from_the_training_classes():
    write_classes("set/Train", ["a", "é"], 2)
    save("set/valid/e\u0301/0.png", Image.new("L", (9, 7)))
    assert labels_of(read_image_folder("set").val) == [1]
    write_classes("set/valid", ["z"], 1)
    with pytest.raises(DataError, match="lacks: z"):
        read_image_folder("set")


def test_a_broken_image_and_a_flat_folder_are_named():
    write_classes("set", ["a", "b"], 2)
    Path("set/b/1.JPG").write_bytes(Path("set/b/1.JPG").read_bytes()[:-20])
    with pytest.raises(DataError, match=r"Cannot read the image set/b/1\.JPG"):
        read_image_folder("set")
    with pytest.raises(DataError, match="a subfolder of images for each class"):
        read_image_folder("set/a")


def test_both_kinds_of_folder_train_from_the_command_line(kit):
    write_classes("images", ["dark", "light"], 20)
    write_pair("train", [0, 4] * 20)
    common = ["train", str(ROOT / "examples/mnist.yaml"), "--backend", kit.name]
    common += ["data.batch_size=4", "trainer.warmup_t=0"]
    assert main([*common, "data.root=.", "work_dir=a"]) == 0
    assert main([*common, "data.name=folder", "data.root=images", "work_dir=b"]) == 0
    assert [jsonl_points(run)["val_accuracy"][-1][1] for run in "ab"] == [1, 1]
    assert main(["evaluate", "a", "data.root=."]) == 0
    assert main(["evaluate", "a", "data.holdout=0.5"]) == 2


def test_two_data_sets_with_the_same_file_names_are_not_taken_for_one():
    for folder, labels in (("fashion", [0, 1, 0, 1, 1]), ("digits", [1, 0, 1, 0, 0])):
        Path(folder).mkdir()
        write_pair(f"{folder}/train", labels)
    with pytest.raises(DataError, match=r"digits/train.* and fashion/train.* differ"):
        read_idx_folder(".")


def test_a_class_of_unreadable_photos_is_not_dropped():
    write_classes("set", ["a", "b"], 2)
    Path("set/c").mkdir()
    Path("set/c/0.HEIC").touch()
    with pytest.raises(DataError, match=r"set/c would be lost: \.HEIC"):
        read_image_folder("set")


def test_a_users_datasets_must_number_their_classes_alike():
    class Samples(list):
        classes = ("a", "b", "c")

    train, val = Samples([(0.0, 0)]), Samples([(1.0, 1)])
    assert from_user((train, val), "load").num_classes == 3
    val.classes = ("a", "c")
    with pytest.raises(DataError, match="number their classes differently"):
        from_user((train, val), "load")
