"""Converts GluonCV's zoo, and checks each model's outputs and gradients against MXNet.

Each model gets a process of its own. Results are added to a file, so a stopped run goes on.
"""

import argparse
import importlib
import inspect
import json
import math
import multiprocessing
import os
import re
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np

import neutral_train_mxnet  # noqa: F401
from neutral_train.backend.registry import get_backend
from neutral_train.errors import NeutralTrainError

FAMILIES = {
    "CenterNet": "center_net",
    "SSD": "ssd_",
    "YOLO": "yolo",
    "R-CNN": "rcnn",
    "Segmentation": "^(fcn|psp|deeplab|icnet|fastscnn|danet)",
    "Pose": "pose",
    "Video": "kinetics|ucf101|hmdb51|sthsth|_custom$",
    "Depth and tracking": "monodepth|siamrpn",
    "Classification": "",
}
SIDES = (32, 64, 96, 112, 128, 224, 256, 299, 300, 331, 512)
CLASSES = ["cat", "dog", "bird"]  # For the detectors that are built for a user's own.
FEW_PROPOSALS = {
    "rpn_train_pre_nms": 100,
    "rpn_train_post_nms": 16,
    "rpn_test_pre_nms": 100,
    "rpn_test_post_nms": 4,
    "num_sample": 8,
    "rcnn_max_dets": 4,
}
TRUE_BOXES = np.array([[[4, 6, 40, 50], [20, 10, 60, 44], [30, 35, 58, 61], [-1] * 4]], np.float32)
TRUE_CLASSES = np.array([[[2], [0], [1], [-1]]], np.float32)


def family_of(name):
    return next(family for family, pattern in FAMILIES.items() if re.search(pattern, name))


def small_settings(name):
    """Some models bake the size of their output, pooling or DropBlock masks into the graph."""
    if name.startswith("resnest"):
        return {"input_size": 96}
    return {"crop_size": 64, "base_size": 64} if family_of(name) == "Segmentation" else {}


def needed_settings(name):
    """What a user has to give, as the name does not say it."""
    settings = {}
    if "custom" in name and family_of(name) in ("SSD", "YOLO", "R-CNN"):
        settings["classes"] = CLASSES
    if name.startswith("custom_"):  # A pyramid has no default levels. These are the zoo's.
        settings |= {"min_stage": 2, "max_stage": 6, "strides": (4, 8, 16, 32, 64)}
        settings |= {"scales": (2, 4, 8, 16, 32), "roi_size": (7, 7)}
    return settings


def use_few_proposals():
    """The R-CNNs' builders fix their counts at thousands, and take no others."""
    from gluoncv.model_zoo import DoubleHeadRCNN, FasterRCNN, MaskRCNN

    def with_few(init):
        known = inspect.signature(init).parameters
        few = {key: count for key, count in FEW_PROPOSALS.items() if key in known}
        return lambda *args, **settings: init(*args, **settings | few)

    for kind in (DoubleHeadRCNN, FasterRCNN, MaskRCNN):
        kind.__init__ = with_few(kind.__init__)


def inputs_for(name):
    """Yield the inputs to try, as shapes or arrays."""
    if family_of(name) == "R-CNN":  # Their evaluation takes one image.
        yield [(1, 3, 64, 64), TRUE_BOXES, TRUE_CLASSES]
    elif "siamrpn" in name:  # The template and the search window, at their only sizes.
        yield [(1, 3, 127, 127), (1, 3, 287, 287)]
    elif "posenet" in name:  # Two frames.
        yield [(2, 6, 64, 64)]
    else:
        yield from ([shape] for shape in shapes_for(name))


def shapes_of(inputs):
    return [getattr(each, "shape", each) for each in inputs]


def shapes_for(name):
    """Small ones first. At 32 pixels most nets end in a 1x1 map, too small for BatchNorm."""
    if "center_net" in name:
        return [(2, 3, 64, 64)]
    sides = SIDES if "cifar" in name else SIDES[1:]
    clips = [
        (2, 3, frames, side, side)
        for side in (32, *sides[:5])
        for frames in (4, 8, 16, 32, 36, 40, 64, 72, 80)
    ]
    images = [(2, 3, side, side) for side in sides]
    shapes = [*clips, *images] if family_of(name) == "Video" else images
    return [(1, *shape[1:]) if math.prod(shape[2:]) > 128**2 else shape for shape in shapes]


def traced(name):
    from gluoncv.nn.dropblock import set_drop_prob
    from mxnet import sym

    from neutral_train_convert.mxnet_graphs.shapes import inferred
    from neutral_train_convert.mxnet_graphs.tracing import export, trace
    from neutral_train_mxnet.zoo import build

    try:
        model = build(name, **small_settings(name), **needed_settings(name))
    except NeutralTrainError:
        model = build(name, **needed_settings(name))
    if name.startswith("deeplab_resnest"):  # Their DropBlock masks fit 224 pixels only.
        model.apply(partial(set_drop_prob, 0))
    graphs = trace(model, name)
    symbols = [sym.load_json(graph) for graph in graphs.graphs.values()]
    for inputs in inputs_for(name):
        given = dict(zip(graphs.inputs, shapes_of(inputs), strict=True))
        if all(inferred(symbol, given, {}) for symbol in symbols):
            return export(model, name, shapes_of(inputs))[0], inputs
    return export(model, name, [])


def randomise(export):
    """The check itself then moves every scale, shift and statistic as well."""
    random = np.random.default_rng(0)
    for name, values in export.weights.items():
        if values.ndim > 1 and name not in export.constants:
            draw = random.standard_normal(values.shape, np.float32)
            export.weights[name] = draw / np.float32(values[0].size ** 0.5)


def check(name):
    from neutral_train_convert.conversion import convert_and_verify

    warnings.simplefilter("ignore")
    started, result = time.perf_counter(), {"name": name, "status": "not traced"}
    try:
        export, inputs = traced(name)
        result["status"] = "failed"
        randomise(export)
        outcome = convert_and_verify(export, inputs)
        proof = outcome.verification
        if proof is None or not proof.worst.keys() & {"gradient", "slope"}:
            raise NeutralTrainError(" ".join([outcome.verdict, *outcome.notes]))
        result |= {
            "status": "passed",
            "type": proof.float_type,
            "shapes": shapes_of(inputs),
            **proof.worst,
        }
        result["notes"] = proof.notes
    except NeutralTrainError as error:
        result["reason"] = " ".join(str(error).split())
    return result | {"seconds": round(time.perf_counter() - started, 1)}


def work(name, path):
    line = json.dumps(check(name))
    print(line[:200], flush=True)
    with path.open("a") as file:
        file.write(f"{line}\n")


def results_in(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["name"]: result for result in map(json.loads, lines)}


def print_tables(names, results):
    print("| Family | Models | Traced | Passed | Worst output | Worst gradient |")
    print("|---" * 6 + "|")
    for family in (*FAMILIES, "All"):
        own = [results[name] for name in names if family in (family_of(name), "All")]
        passed = [each for each in own if each["status"] == "passed"]
        worst = (
            max((each.get(key, 0) for each in passed), default=0) for key in ("output", "gradient")
        )
        counts = len(own), sum(each["status"] != "not traced" for each in own), len(passed)
        print(
            "|",
            " | ".join([family, *map(str, counts), *(f"{e:.0e}" if e else "" for e in worst)]),
            "|",
        )
    remarks = defaultdict(list)
    for name in names:
        result = results[name]
        said = (
            [f"{result['status']}: {result['reason']}"] if "reason" in result else result["notes"]
        )
        for remark in said + ["float32"] * (result.get("type") == "float32"):
            remarks[remark.replace(name, "it")].append(name)
    for remark, own in remarks.items():
        print(f"\n{remark}\n  {', '.join(own)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the names that match this")
    parser.add_argument("--results", type=Path, default="zoo_conversion.jsonl")
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    # Imported once, and forked for each model: nothing has computed yet.
    importlib.import_module("neutral_train_convert.conversion")
    get_backend("mxnet")
    from gluoncv.model_zoo import get_model_list

    use_few_proposals()
    names = [n for n in get_model_list() if "int8" not in n and re.search(args.pattern, n)]
    waiting, running = [name for name in names if name not in results_in(args.results)], []
    while waiting or running:
        while waiting and len(running) < args.processes:
            fork = multiprocessing.get_context("fork")
            running.append(fork.Process(target=work, args=(waiting.pop(0), args.results)))
            running[-1].start()
        time.sleep(0.1)
        running = [process for process in running if process.is_alive()]
    crashed = {name: {"status": "failed", "reason": "The process died."} for name in names}
    print_tables(names, crashed | results_in(args.results))


if __name__ == "__main__":
    main()
