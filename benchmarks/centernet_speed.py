"""Images a second of CenterNet ResNet-18 on Gluon, data loading included, against GluonCV's way.

Each run has a process of its own, because MXNet reads its number of threads on import.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from rounds import in_an_empty_folder, print_ratios

SIDE, BATCH, WARMUP, STEPS = 256, 8, 2, 5
CONFIG = Path(__file__).resolve().parents[1] / "examples/centernet.yaml"


def gluoncv_loop(root, step_ended):
    import mxnet as mx
    import numpy as np
    from gluoncv import loss as losses
    from gluoncv.data.batchify import Stack, Tuple
    from gluoncv.data.transforms.presets.center_net import CenterNetDefaultTrainTransform
    from gluoncv.model_zoo import get_model

    from neutral_train.recipes.centernet.reading import read_folder

    data = read_folder("auto", root)
    transform = CenterNetDefaultTrainTransform(SIDE, SIDE, len(data.classes), scale_factor=4)

    def sample(image):
        labels = np.column_stack([image.boxes, image.labels]).astype("float32")
        return transform(mx.image.imread(str(image.source)), labels)

    dataset = mx.gluon.data.SimpleDataset(data.train).transform(sample)
    options = {"batchify_fn": Tuple([Stack() for _ in range(6)]), "num_workers": 4}
    loader = mx.gluon.data.DataLoader(dataset, BATCH, True, **options)
    net = get_model("center_net_resnet18_v1b_voc", pretrained_base=False)
    net.initialize()
    net.reset_class(data.classes)
    net.hybridize()
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 1.25e-4})
    focal = losses.HeatmapFocalLoss(from_logits=True)
    size_loss, offset_loss = losses.MaskedL1Loss(weight=0.1), losses.MaskedL1Loss()
    for batch in loader:
        images, heatmap, *targets = (array.as_in_context(mx.cpu()) for array in batch)
        with mx.autograd.record():
            maps = net(images)
            loss = focal(maps[0], heatmap) + size_loss(maps[1], *targets[:2])
            loss = loss + offset_loss(maps[2], *targets[2:])
        loss.backward()
        trainer.step(1)
        loss.asnumpy()
        step_ended()


def ours(root, step_ended):
    import neutral_train as nt
    from neutral_train.config.yaml_file import read_document
    from neutral_train.recipes.config import Config
    from neutral_train.recipes.run import Run

    class Clock(nt.HookBase):
        priority = 1

        def after_iter(self):
            step_ended()

    words = [f"data.root={root}", f"data.size={SIDE}", f"data.batch_size={BATCH}"]
    words += ["backend=mxnet", "model.backbone=null", "trainer.max_epochs=1"]
    trainer = Run(Config(read_document(CONFIG), words)).trainer
    trainer.register_hook(Clock())
    trainer.train()


class Enough(Exception):
    pass


def time_a_step(train, root):
    import neutral_train_mxnet  # noqa: F401

    # isort: split
    import mxnet as mx

    ends = []

    def step_ended():
        mx.nd.waitall()
        ends.append(time.perf_counter())
        if len(ends) == WARMUP + STEPS:
            raise Enough

    with in_an_empty_folder(), suppress(Enough):
        train(root, step_ended)
    return (ends[-1] - ends[WARMUP - 1]) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=os.path.abspath, help="a folder of labelled images")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["gluoncv_loop", "ours"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(time_a_step(globals()[args.only], args.root))
        return
    cores = len(os.sched_getaffinity(0))
    contenders = {
        # Left alone, MXNet takes half of the cores.
        "GluonCV, default threads": ("gluoncv_loop", max(1, cores // 2)),
        "GluonCV, equal threads": ("gluoncv_loop", cores),
        "neutral_train": ("ours", cores),
    }
    seconds = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, (function, threads) in contenders.items():
            command = [sys.executable, __file__, args.root, "--only", function]
            environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
            seconds[name].append(float(subprocess.check_output(command, env=environment)))
    print(f"The time of a step on {BATCH} images. Each ratio is how many times ours is as fast.")
    print_ratios(seconds, "neutral_train")


if __name__ == "__main__":
    main()
