"""The recipes' peak memory on ten times the images, and their refusals under a cap. Linux only."""

import gzip
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

CAP = 2 * 2**30
QUICK = ["model.backbone=null", "data.size=224", "data.batch_size=4", "trainer.max_iters=3"]


def train(*words, cap=None):
    """Return the exit status, the seconds, the peak in MB and the last line of errors."""

    def limit():
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    start, command = time.monotonic(), [sys.executable, "-m", "neutral_train", "train", *words]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*command, "--fresh"], preexec_fn=limit, **pipes)
    errors = process.stderr.read().strip().rpartition("\n")[2]
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start
    return os.waitstatus_to_exitcode(status), seconds, usage.ru_maxrss / 1024, errors


def write_images(root, count):
    """Class folders with YOLO labels beside the images, which serve both tasks."""
    for n in range(count):
        folder = Path(root, "val" if n < 8 else "train", "ab"[n % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((40, 30), 60).resize((320, 240)).save(folder / f"{n}.jpg")
        (folder / f"{n}.txt").write_text("0 0.5 0.5 0.4 0.4")


def write_idx(root, shape, content, label):
    Path(root).mkdir()
    images = struct.pack(">HBB3I", 0, 8, 3, *shape) + content
    Path(root, "train-images-idx3.gz").write_bytes(gzip.compress(images, 1))
    Path(root, "train-labels-idx1").write_bytes(struct.pack(">HBB3I", 0, 12, 1, 2, 0, label))


def oversized():
    write_images("huge", 12)
    Image.new("1", (13_000, 13_000)).save("huge/train/a/8.jpg", "PNG")
    write_idx("bomb", (2**22, 28, 28), bytes(2**26), 1)
    write_idx("label", (2, 4, 4), bytes(32), 2**31 - 1)
    Path("deep.yaml").write_text("model: " + "[" * 5000 + "]" * 5000)
    doubling = ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(40))
    for task in ("classification", "centernet"):
        yield f"{task}, an image of 169 million pixels", [task, "data.root=huge", *QUICK]
        yield f"{task}, data.size=100000", [task, "data.root=300", "data.size=100000"]
    yield "an IDX file of 3 GB", ["classification", "data.root=bomb"]
    yield "a label of 2**31 - 1", ["classification", "data.root=label"]
    yield "YAML 5,000 deep", ["deep.yaml"]
    yield "aliases that double", ["classification", f"model.x=[&a0 [1], {doubling}]"]


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    for count in (300, 3000):
        write_images(str(count), count)
    for task in ("classification", "centernet"):
        few, many = (train(task, f"data.root={count}", *QUICK) for count in (300, 3000))
        assert few[0] == many[0] == 0, (few, many)
        print(f"{task}: {few[2]:.0f} MB, then {many[2]:.0f} MB ({many[2] / few[2]:.2f})")
    for name, words in oversized():
        status, seconds, peak, error = train(*words, cap=CAP)
        print(f"{name}: status {status} in {seconds:.1f} s, {peak:.0f} MB. ...{error[-90:]}")
