"""Pasted objects are read back from the pixels, where each has a colour of its own."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from neutral_train.recipes.centernet.boxes import LabelledImage, area
from neutral_train.recipes.centernet.copy_paste import CopyPaste
from neutral_train.recipes.centernet.inputs import BoxAugmentation

SIZE = (256, 384)
SMALL, LARGE = [100, 60, 130, 80], [200, 100, 300, 220]
COLOURS = ["red", "lime"]


def picture(*boxes, scale=1, size=SIZE):
    """The nth box has the label n, and fills the nth channel."""
    image = Image.new("RGB", (size[1] * scale, size[0] * scale))
    boxes, never = np.reshape(boxes, (-1, 4)).astype(int) * scale, np.zeros(len(boxes), bool)
    for box, colour in zip(boxes.tolist(), COLOURS, strict=False):
        image.paste(colour, box)
    labels = np.arange(len(boxes))
    return LabelledImage(image, image.size[::-1], boxes * 1.0, labels, never, never, area(boxes))


def paster(*images, paste=6, zoom=0.0):
    return CopyPaste(images, SIZE, BoxAugmentation(zoom=zoom, paste=paste))


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 3))
def test_a_copys_box_frames_it_at_the_scale_of_its_new_image(seed, donor_scale, scale):
    np.random.seed(seed)
    empty = picture(scale=scale)
    pasted = paster(picture(SMALL, LARGE, scale=donor_scale), paste=1, zoom=0.25)(empty)
    [box], pixels = pasted.boxes, np.asarray(pasted.open())
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(box, seen, atol=1)
    assert 0.79 < (box[2] - box[0]) / (30 * scale) < 1.3
    assert pasted.labels.tolist() == [0] and not pixels[..., 1].any()
    assert not np.asarray(empty.open()).any()


@pytest.mark.parametrize("seed", range(5))
def test_no_object_is_hidden_however_many_are_pasted(seed):
    np.random.seed(seed)
    sample = picture(SMALL, LARGE)
    pasted = paster(sample, paste=200)(sample)
    pixels = np.asarray(pasted.open())
    assert 30 < len(pasted.boxes) < 200
    boxes = pasted.boxes.round().astype(int)
    for (left, top, right, bottom), label in zip(boxes, pasted.labels, strict=True):
        assert (pixels[top:bottom, left:right, label] > 127).mean() > 0.25


@pytest.mark.parametrize(
    "donor",
    [
        picture(LARGE),
        picture(),
        picture([0, 60, 30, 80]),
        picture([100, 60, 102, 62]),
        picture(SMALL, [105, 65, 135, 85]),
        replace(picture(SMALL), difficult=np.ones(1, bool)),
        replace(picture(SMALL), crowd=np.ones(1, bool)),
    ],
    ids=["large", "none", "cut", "a slip", "with a neighbour", "difficult", "a crowd"],
)
def test_only_small_whole_single_objects_are_copied(donor):
    pasted = paster(donor)(picture())
    assert not len(pasted.boxes) and not np.asarray(pasted.open()).any()


def test_a_few_small_objects_do_not_swamp_a_set():
    np.random.seed(0)
    images = [picture(SMALL), *[picture(LARGE)] * 49]
    paste = paster(*images)
    copies = sum(len(paste(image).boxes) - 1 for image in images * 40)
    assert copies / 40 == pytest.approx(6, rel=0.3)


def test_an_image_that_is_too_narrow_gets_no_copy():
    assert not len(paster(picture(SMALL))(picture(size=(256, 8))).boxes)
