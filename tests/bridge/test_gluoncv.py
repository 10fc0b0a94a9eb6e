"""GluonCV's own models and losses, through PyTorch. Plain GluonCV then loads the result."""

import sys

import numpy as np
import pytest

import neutral_train as nt
from support import ROOT, jsonl_points, run
from support.bridge import trainer_for, weights

pytestmark = [
    pytest.mark.needs("torch", "mxnet"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.timeout(900),
]

SIDE = 64
IMAGES = np.random.RandomState(0).rand(2, 3, SIDE, SIDE).astype("float32")
BOXES = np.array([[[4, 6, 40, 50], [20, 10, 60, 44]], [[30, 5, 58, 61], [2, 2, 60, 62]]], "float32")
IDS = np.array([[[2], [0]], [[1], [0]]], "float32")


def centernet(mx, gluoncv, net):
    from gluoncv.model_zoo.center_net.target_generator import CenterNetTargetGenerator

    generate = CenterNetTargetGenerator(20, SIDE // 4, SIDE // 4)
    targets = [generate(boxes / 4, ids[:, 0]) for boxes, ids in zip(BOXES, IDS, strict=True)]
    focal, l1 = gluoncv.loss.HeatmapFocalLoss(from_logits=True), gluoncv.loss.MaskedL1Loss()

    def loss(maps, heat, sizes, size_mask, offsets, offset_mask):
        terms = (
            focal(maps[0], heat),
            l1(maps[1], sizes, size_mask),
            l1(maps[2], offsets, offset_mask),
        )
        return terms[0] + 0.1 * terms[1] + terms[2]

    return (IMAGES, *(mx.nd.stack(*each) for each in zip(*targets, strict=True))), loss


def ssd(mx, gluoncv, net):
    from gluoncv.model_zoo.ssd.target import SSDTargetGenerator

    with mx.autograd.train_mode():
        anchors = net(mx.nd.array(IMAGES))[2]
    generate = SSDTargetGenerator(iou_thresh=0.2, negative_mining_ratio=-1)
    targets = generate(anchors, None, mx.nd.array(BOXES), mx.nd.array(IDS))[:2]
    multibox = gluoncv.loss.SSDMultiBoxLoss()
    return (IMAGES, *targets), lambda outputs, *targets: multibox(*outputs[:2], *targets)[0][0]


def yolo(mx, gluoncv, net):
    from gluoncv.model_zoo.yolo.yolo_target import YOLOV3PrefetchTargetGenerator

    images, boxes = mx.nd.array(IMAGES), mx.nd.array(BOXES)
    with mx.autograd.train_mode():
        _, anchors, offsets, maps, *_ = net(images[:1])
    targets = YOLOV3PrefetchTargetGenerator(20)(
        images, maps, anchors, offsets, boxes, mx.nd.array(IDS)
    )
    names = ("objectness", "centre", "scale", "class")  # In training, the block returns its losses.

    def step(net, batch):
        terms = dict(zip(names, net(*batch), strict=True))
        return {"loss": sum(terms.values()), **terms}

    return (IMAGES, BOXES, *targets), step


def fcn(mx, gluoncv, net):
    mixed = gluoncv.loss.MixSoftmaxCrossEntropyLoss(aux=True, aux_weight=0.4)
    labels = (IMAGES[:, 0] * 4).round() - 1  # Some are ignored.
    return (IMAGES, labels), lambda outputs, labels: mixed(*outputs, labels)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "options", "task"),
    [
        slow("center_net_resnet18_v1b_voc", {}, centernet),
        slow("center_net_resnet18_v1b_dcnv2_voc", {}, centernet),
        ("ssd_300_mobilenet0.25_voc", {}, ssd),
        slow("yolo3_mobilenet0.25_voc", {}, yolo),
        slow("fcn_resnet50_voc", {"crop_size": SIDE, "base_size": SIDE}, fcn),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_it_trains_and_plain_gluoncv_predicts_the_same(name, options, task):
    import gluoncv
    import mxnet as mx

    options = {"pretrained_base": False, **options}

    def losses(backend, count):
        nt.set_random_seed(0)
        net = gluoncv.model_zoo.get_model(name, **options)
        net.apply(lambda block: vars(block).update(_rate=0) if hasattr(block, "_rate") else None)
        net.initialize()
        with mx.autograd.train_mode():
            net(mx.nd.array(IMAGES))
        for variance in net.collect_params(
            ".*_var"
        ).values():  # SSD's start at random, even below 0.
            variance.data()[:] = 1
        batch, loss = task(mx, gluoncv, net)
        settings = {
            "step_fn" if task is yolo else "loss_fn": loss,
            "max_iters": count,
            "work_dir": f"{backend}",
            "log_period": 1,
        }
        trainer = trainer_for(net, backend, ("adam", {"learning_rate": 2e-4}), [batch], **settings)
        trainer.train()
        return trainer, [value for _, value in jsonl_points(f"{backend}")["total_loss"]]

    trainer, ours = losses("torch", 12)
    assert ours[-1] < 0.95 * ours[0]
    if "dcnv2" not in name:  # MXNet cannot train that on a CPU.
        assert losses(None, 1)[1][0] == pytest.approx(ours[0], rel=1e-4)
    trainer.model.save_parameters("trained.params")
    plain = gluoncv.model_zoo.get_model(name, **options)
    plain.load_parameters("trained.params")
    assert weights(plain).keys() == weights(trainer.model).keys()
    ours, theirs = nt.predict(trainer.model, IMAGES), plain(mx.nd.array(IMAGES))
    if task is fcn:
        return np.testing.assert_allclose(ours[0], theirs[0].asnumpy(), 1e-3, 1e-4)
    # Boxes with nearly equal scores may change places.
    np.testing.assert_allclose(ours[1], theirs[1].asnumpy(), 1e-3, 1e-5)
    for own, other in zip(ours[2], theirs[2].asnumpy(), strict=True):
        assert np.abs(other[:20] - own[0]).max(-1).min() < 1e-2
    return None


@pytest.mark.slow
def test_the_example_learns():
    script = ROOT / "examples" / "train_ssd.py"
    run([sys.executable, script, "--backend", "torch", "--work-dir", "work_dir"])
    assert jsonl_points()["mAP"][-1][1] > 0.8
