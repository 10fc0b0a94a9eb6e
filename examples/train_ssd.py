"""Trains GluonCV's SSD with GluonCV's loss, to find bright squares.

`--backend torch` trains the same Gluon model through PyTorch, and so on today's GPUs.
"""

import neutral_train_mxnet  # noqa: F401  # Lets MXNet import.

# isort: split
import gluoncv
import mxnet as mx
import numpy as np
from gluoncv.model_zoo.ssd.target import SSDTargetGenerator

import neutral_train as nt

SIDE = 128


def squares(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy images with one square each, and its corners."""
    images, boxes = np.random.rand(count, 3, SIDE, SIDE) - 0.5, np.zeros((count, 1, 4))
    for image, box in zip(images, boxes, strict=True):
        (x, y), side = np.random.randint(0, SIDE // 2, 2), np.random.randint(40, SIDE // 2)
        image[:, y : y + side, x : x + side] += 2
        box[0] = x, y, x + side, y + side
    return images, boxes


def main() -> None:
    parser = nt.ConfigArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["mxnet", "torch"], default="mxnet")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--work-dir", default="work_dir/train_ssd")
    args = parser.parse_args()
    nt.set_random_seed(0)

    options = {"classes": ["square"], "pretrained_base": False}
    net = gluoncv.model_zoo.get_model("ssd_300_mobilenet0.25_custom", **options)
    net.initialize()
    with mx.autograd.train_mode():
        _, _, anchors = net(mx.nd.zeros((1, 3, SIDE, SIDE)))

    images, boxes = squares(args.images)
    match, ids = SSDTargetGenerator(negative_mining_ratio=-1), mx.nd.zeros((len(boxes), 1, 1))
    classes, offsets, _ = match(anchors, None, mx.nd.array(boxes), ids)
    data = nt.data.ArrayDataset(images, classes.asnumpy(), offsets.asnumpy())
    multibox = gluoncv.loss.SSDMultiBoxLoss()

    def loss(outputs, classes, offsets):
        _, [class_loss], [box_loss] = multibox(outputs[0], outputs[1], classes, offsets)
        return {"class_loss": class_loss.sum(), "box_loss": box_loss.sum()}

    held_out, true_boxes = squares(32)

    def evaluate() -> dict[str, float]:
        found_ids, scores, found = nt.predict(net, held_out)
        metric = gluoncv.utils.metrics.VOCMApMetric()
        metric.update(found, found_ids, scores, true_boxes, np.zeros((32, 1)))
        return {"mAP": metric.get()[1]}

    trainer = nt.Trainer(
        net,
        mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 5e-3}),
        nt.schedules.Cosine(),
        nt.data.Loader(data, 8, shuffle=True),
        max_epochs=args.epochs,
        work_dir=args.work_dir,
        loss_fn=loss,
        device="auto",
        backend=args.backend,  # The only difference.
    )
    trainer.register_hook(nt.EvalHook(2, evaluate))
    trainer.train()
    net.save_parameters(f"{args.work_dir}/ssd.params")


if __name__ == "__main__":
    main()
