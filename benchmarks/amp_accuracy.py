"""Held-out accuracy on the digits in float32 and in each low type, over several seeds."""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path

from neutral_train.cli import main

CONFIG = Path(__file__).parents[1] / "examples" / "digits.yaml"


def accuracy(backend: str, precision: str, seed: int) -> float:
    words = [f"seed={seed}", "trainer.eval_period=0", "trainer.checkpoint_period=0"]
    if precision != "float32":
        words += ["trainer.enable_amp=true", f"trainer.amp_dtype={precision}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if main(["train", str(CONFIG), *words, "--backend", backend, "--work-dir", folder]):
            raise SystemExit("The run failed.")
        last_line = Path(folder, "metrics.jsonl").read_text().splitlines()[-1]
    return 100 * float(json.loads(last_line)["val_accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    for backend in ("torch", "mxnet"):
        for precision in ("float32", "float16", "bfloat16"):
            found = [accuracy(backend, precision, seed) for seed in seeds]
            mean, spread = statistics.mean(found), f"{min(found):.1f} to {max(found):.1f}"
            print(f"{backend:6}{precision:9} mean {mean:.2f}%  ({spread})", flush=True)
