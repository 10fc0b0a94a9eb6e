"""Targets, decoding, losses and scores, against GluonCV's and pycocotools."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from neutral_train.backend.values import to_numpy
from neutral_train.recipes.centernet import build_loss, build_region_loss, maps, metrics
from neutral_train.recipes.centernet.boxes import Detections, LabelledImage, area
from neutral_train.recipes.centernet.inputs import BoxAugmentation, Letterbox
from neutral_train.recipes.centernet.views import views_for
from support import kit_for

SIZE = (64, 96)
with_gluoncv = pytest.mark.needs("mxnet")


@pytest.fixture
def nd():
    kit_for("mxnet")
    import mxnet

    return mxnet.nd


def random_boxes(random, count, size=SIZE):
    return np.sort(random.uniform(0, size[::-1], (count, 2, 2)), axis=1).reshape(-1, 4)


def scenes(seed, excuse):
    """Class 3 is found but never there, and class 4 is there but never found."""
    random, images, found = np.random.RandomState(seed), [], []
    for count in random.randint(0, 9, 25):
        boxes, labels = random_boxes(random, count, (200, 300)), random.choice([0, 1, 2, 4], count)
        flags = {"difficult": np.zeros(count, bool), "crowd": np.zeros(count, bool)}
        flags[excuse] = random.rand(count) < 0.2
        images.append(
            LabelledImage(None, (200, 300), boxes, labels, **flags, areas=area(boxes) / 2)
        )
        near = np.tile(boxes, (2, 1)) + random.normal(0, 5, (2 * count, 4))
        guesses = np.concatenate([near, random_boxes(random, 3, (200, 300))])
        guesses = np.sort(guesses.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        guessed = np.concatenate([labels, labels, random.randint(0, 4, 3)])
        each = Detections(guesses, random.rand(len(guesses)), guessed)
        found.append(each.select((guessed != 4) & (random.rand(len(guesses)) < 0.8)))
    return images, found


@with_gluoncv
@pytest.mark.parametrize("seed", range(5))
def test_voc_scores_equal_gluoncvs(nd, seed):
    from gluoncv.utils.metrics import VOCMApMetric

    images, found = scenes(seed, "difficult")
    theirs = VOCMApMetric(0.5, list("abcde"))
    for image, each in zip(images, found, strict=True):
        arrays = (each.boxes, each.labels, each.scores, image.boxes, image.labels, image.difficult)
        theirs.update(*(array[None] for array in arrays))
    ours = metrics.voc_average_precisions(images, found, 5)
    assert 0.1 < ours[0] < 0.95 and math.isnan(ours[3]) and ours[4] == 0
    np.testing.assert_allclose([*ours, metrics.nanmean(ours)], theirs.get()[1], atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_coco_scores_equal_those_of_pycocotools_from_files(seed):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    from support.labelled import write

    def entry(n, box, label, **more):
        bbox = [*box[:2], *(box[2:] - box[:2])]
        return {"image_id": 5 * n + 1, "category_id": 3 * int(label) + 2, "bbox": bbox, **more}

    images, found = scenes(seed, "crowd")
    truths, guesses = [], []
    for n, (image, each) in enumerate(zip(images, found, strict=True)):
        for box, label, size, crowd in zip(
            image.boxes, image.labels, image.areas, image.crowd, strict=True
        ):
            truths.append(entry(n, box, label, area=size, iscrowd=int(crowd), id=len(truths) + 100))
        guesses += [entry(n, box, label, score=s) for box, s, label in zip(*each, strict=True)]
    ids = {"images": range(1, 125, 5), "categories": range(2, 17, 3)}
    lists = {name: [{"id": n} for n in numbers] for name, numbers in ids.items()}
    write("truth.json", {"info": {}, "annotations": truths, **lists})
    truth = COCO("truth.json")
    theirs = COCOeval(truth, truth.loadRes(guesses), "bbox")
    for stage in (theirs.evaluate, theirs.accumulate, theirs.summarize):
        stage()
    ours = metrics.coco_average_precisions(images, found, 5)
    assert 0.1 < ours["AP50"] < 0.95
    np.testing.assert_allclose(list(ours.values()), theirs.stats[:6], atol=1e-9)


def test_finding_nothing_scores_zero():
    images, found = scenes(0, "crowd")
    nothing = [each.select(slice(0)) for each in found]
    assert metrics.nanmean(metrics.voc_average_precisions(images, nothing, 5)) == 0
    assert metrics.coco_average_precisions(images, nothing, 5)["AP"] == 0


@with_gluoncv
@pytest.mark.parametrize("seed", range(4))
def test_targets_equal_gluoncvs(nd, seed):
    from gluoncv.model_zoo.center_net.target_generator import CenterNetTargetGenerator

    random = np.random.RandomState(seed)
    boxes, labels = random_boxes(random, 30, (256, 384)), random.randint(0, 3, 30)
    ours = maps.encode(boxes, labels, 3, (256, 384))
    theirs = CenterNetTargetGenerator(3, 96, 64).forward(boxes / 4, labels)
    mask = ours.centres.repeat(2, axis=0)
    for own, other in zip(
        (ours.heatmap, ours.sizes, mask, ours.offsets, mask), theirs, strict=True
    ):
        np.testing.assert_allclose(own, other.asnumpy(), atol=1e-5)


def random_maps(random):
    heatmap = random.uniform(1e-4, 1 - 1e-4, (2, 3, 16, 24))
    return [a.astype("float32") for a in (heatmap, *random.uniform(0, 5, (2, 2, 2, 16, 24)))]


@with_gluoncv
def test_decoding_equals_gluoncvs(nd):
    from gluoncv.nn.coder import CenterNetDecoder

    arrays = random_maps(np.random.RandomState(0))
    heatmap, sizes, offsets = map(nd.array, arrays)
    peaks = nd.Pooling(heatmap, (3, 3), "max", stride=(1, 1), pad=(1, 1)) == heatmap
    labels, scores, boxes = CenterNetDecoder(40)(heatmap * peaks, sizes, offsets)
    ours = maps.decode(*(array[1] for array in arrays), 40)
    for own, other in zip(ours, (boxes, scores, labels), strict=True):
        np.testing.assert_allclose(own, other.asnumpy()[1], atol=1e-4)


@with_gluoncv
@pytest.mark.parametrize("count", [0, 1, 9])
def test_the_losses_equal_gluoncvs(kit, nd, count):
    from gluoncv.loss import HeatmapFocalLoss, MaskedL1Loss

    random = np.random.RandomState(count)
    predicted = random_maps(random)
    samples = [
        maps.encode(random_boxes(random, count), random.randint(0, 3, count), 3, SIZE) for _ in "ab"
    ]
    targets = [np.stack(parts) for parts in zip(*samples, strict=True)]
    ours = build_loss(0.1, 2, backend=kit.name)(
        list(map(kit.array, predicted)), *map(kit.array, targets)
    )
    heatmap, sizes, offsets = (
        map(nd.array, pair) for pair in zip(predicted, targets, strict=False)
    )
    mask = nd.array(targets[3].repeat(2, axis=1))
    theirs = [
        HeatmapFocalLoss(from_logits=True)(*heatmap),
        MaskedL1Loss(0.1)(*sizes, mask),
        MaskedL1Loss(2)(*offsets, mask),
    ]
    for own, other in zip(ours.values(), theirs, strict=True):
        assert kit.numpy(own).item() == pytest.approx(other.asscalar(), rel=1e-5)


@given(st.integers(0, 10**6), st.integers(20, 900), st.integers(20, 900))
def test_a_box_comes_back_from_the_maps_in_the_images_own_pixels(seed, height, width):
    box = random_boxes(np.random.RandomState(seed), 1, (height, width))
    letterbox = Letterbox.fit((height, width), SIZE)
    targets = maps.encode(letterbox.to_input(box), [1], 2, SIZE)
    found = maps.decode(*targets[:3], top_k=5)
    assert (found.labels.tolist(), found.scores.tolist()) == ([1], [1])
    np.testing.assert_allclose(letterbox.to_original(found.boxes), box, atol=1e-3)


@given(st.integers(0, 10**6))
def test_augmented_boxes_still_frame_their_objects(seed):
    picture, box, no = (
        Image.new("RGB", (150, 200)),
        np.array([[20.0, 30, 90, 120]]),
        np.zeros(1, bool),
    )
    picture.paste("white", (20, 30, 90, 120))
    sample = LabelledImage(picture, (200, 150), box, np.array([0]), no, no, area(box))
    np.random.seed(seed)
    pixels, boxes, _ = BoxAugmentation(True, True, zoom=0.4, shift=0.15, colour=0.1)(sample, SIZE)
    rows, columns = np.nonzero(pixels[0] > 170)
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(boxes[0], seen, atol=1)


def test_only_a_kept_box_of_the_same_class_removes_another():
    boxes = np.array([[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10], [0, 0, 10, 10]], float)
    found = Detections(boxes, np.array([0.9, 0.8, 0.7, 0.6]), np.array([0, 0, 0, 1]))
    assert maps.non_max_suppression(found, 0.5).scores.tolist() == [0.9, 0.7, 0.6]
    assert len(maps.non_max_suppression(found, 1).scores) == 4


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("flip", [False, True])
def test_the_maps_of_every_view_are_turned_back(flip, shift):
    box, batch = np.array([[10.5, 7, 41, 30]]), np.zeros((1, 3, *SIZE))
    batch[..., 7:30, 10:41] = [0.5] + [1] * 30
    own, seen = maps.encode(box, [0], 1, SIZE), set()
    for view in views_for(flip, shift):
        plane = view.of(batch)[0, 0]
        rows, columns = plane.nonzero()  # A perfect network would find the box here.
        first, last = columns.min(), columns.max()
        left, right = first + 1 - plane[:, first].max(), last + plane[:, last].max()
        found = np.array([[left, rows.min(), right, rows.max() + 1]])
        turned = view.restored(maps.encode(found, [0], 1, plane.shape)[:3], SIZE)
        np.testing.assert_array_equal(turned[0], own.heatmap)
        np.testing.assert_allclose(maps.decode(*turned, top_k=1).boxes, box)
        assert not np.any(np.mod(plane.shape, 32)) and (flip or not view.is_mirrored)
        seen.add(tuple(found[0] % 32))
    assert len(seen) == (4 if shift else 1 + flip)


def test_every_cell_of_a_region_decodes_to_its_box_and_each_object_counts_once():
    boxes = np.array([[3, 5, 11, 14], [20, 10, 220, 150], [100, 70, 130, 95], [250, 0, 256, 3.0]])
    targets = maps.encode_regions(boxes, np.zeros(4, int), 1, (160, 256))
    weights = np.zeros(4)
    for row, column in zip(*np.nonzero(targets.centres[0]), strict=True):
        middle = np.array([column, row]) + targets.offsets[:, row, column]
        half = targets.sizes[:, row, column] / 2
        errors = np.abs(np.concatenate([middle - half, middle + half]) * 4 - boxes).max(axis=1)
        assert errors.min() < 1e-4
        weights[errors.argmin()] += targets.centres[0, row, column]
    np.testing.assert_allclose(weights, 1, rtol=1e-5)
    assert np.count_nonzero(targets.centres) > 200
    assert targets.centres[targets.heatmap == 1].all()


def test_a_regions_peak_is_one_cell_with_the_shape_of_its_box():
    [_, plane] = maps.encode_regions(np.array([[22, 42, 222, 82.0]]), [1], 2, (128, 256)).heatmap
    assert np.argwhere(plane == 1).tolist() == [[15, 30]]
    assert plane[15, 35] == pytest.approx(plane[16, 30]) == math.exp(-0.5 / 0.9**2)


def giou_by_corners(a, b):
    def covered(left, top, right, bottom):
        return max(right - left, 0) * max(bottom - top, 0)

    shared = covered(*np.maximum(a[:2], b[:2]), *np.minimum(a[2:], b[2:]))
    hull = covered(*np.minimum(a[:2], b[:2]), *np.maximum(a[2:], b[2:]))
    union = covered(*a) + covered(*b) - shared
    return shared / union - (hull - union) / hull


@pytest.mark.parametrize("count", [0, 1, 9])
def test_the_region_loss_is_each_objects_mean_giou(kit, count):
    random = np.random.RandomState(count)
    targets = maps.encode_regions(random_boxes(random, count), np.zeros(count, int), 1, SIZE)
    sizes, offsets = random.uniform(1, 9, (2, 16, 24)), random.normal(0, 4, (2, 16, 24))
    guess = targets.heatmap * 0 + 0.5, np.float32(sizes), np.float32(offsets)
    loss = build_region_loss(3, backend=kit.name)
    terms = loss([kit.array(x[None]) for x in guess], *(kit.array(x[None]) for x in targets))
    starts_and_ends = [
        np.concatenate([middle - sides / 2, middle + sides / 2])
        for sides, middle in (guess[1:], targets[1:3])
    ]
    expected = sum(
        targets.centres[0, r, c] * (1 - giou_by_corners(*(x[:, r, c] for x in starts_and_ends)))
        for r, c in np.argwhere(targets.centres[0])
    )
    assert to_numpy(terms["box_loss"]).item() == pytest.approx(3 * expected / max(count, 1), 1e-4)


def test_a_size_below_zero_is_pulled_up(kit):
    targets = maps.encode_regions(np.array([[8, 8, 24, 16.0]]), [0], 1, SIZE)
    targets, layer = [kit.array(x[None]) for x in targets], kit.linear(1, 1)
    loss = build_region_loss(backend=kit.name)

    def compute():
        sizes = targets[1] * 0 - 5 + layer(kit.array(np.zeros((1, 1), np.float32))).sum()
        return loss([targets[0] * 0 + 0.5, sizes, targets[2]], *targets)["box_loss"]

    kit.backward(compute)
    assert to_numpy(kit.gradients(layer)["bias"]).item() < 0


@pytest.mark.parametrize(
    ("size", "side", "expected"),
    [((480, 640), 300, (192, 256)), ((480, 640), 10, (384, 512)), ((3000, 100), 50, (512, 32))],
)
def test_the_automatic_size_follows_the_images_and_their_objects(size, side, expected):
    from neutral_train.recipes.centernet.inputs import size_for

    boxes, never = np.array([[0.0, 0, side, side]]), np.zeros(1, bool)
    image = LabelledImage(None, size, boxes, np.zeros(1, int), never, never, area(boxes))
    assert size_for([image]) == expected
