"""Check a checkpoint and say what it holds. Needs no framework."""

import argparse
from pathlib import Path

from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.storage import checkpoint_file
from neutral_train.utils.text import table

_UNITS = {"epochs": "epochs", "iters": "iterations", "updates": "updates"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("--arrays", action="store_true", help="list every array as well")


def run(args: argparse.Namespace) -> int:
    checkpoint = checkpoint_file.read(Path(args.checkpoint))
    tree, arrays, about = checkpoint.tree, checkpoint.arrays, checkpoint.metadata
    progress, metrics = tree["progress"], MetricStorage()
    metrics.load_state_dict(checkpoint.section("metrics"))
    weights = [array for key, array in arrays.items() if key.startswith("model/")]
    frozen = tree.get("frozen") or {}
    counts = (f"{progress[f'num_{unit}_completed']} {label}" for unit, label in _UNITS.items())
    megabytes = checkpoint.path.stat().st_size / 1e6
    num_stateful = len(checkpoint.section("optimizer")["parameters"])
    rows = [
        ("File", f"{checkpoint.path} ({megabytes:.2f} MB, checksum good)"),
        ("Format", f"{about['format_version']}, written by {about['written_by']}"),
        ("Backend", tree["backend"]),
        ("Ranks", str(tree.get("launch", {}).get("ranks", 1))),
        ("Completed", ", ".join(counts)),
        ("Model", f"{sum(array.size for array in weights):,} values in {len(weights)} arrays"),
        *[("Left out", f"{len(frozen)} frozen weights")] * bool(frozen),
        ("Optimizer", f"{tree['optimizer']['kind']}, with state for {num_stateful} parameters"),
        ("Hooks", ", ".join(checkpoint.section("hooks"))),
        ("Metrics", "" if metrics else "none"),
    ]
    for name, (iteration, value) in metrics.values_maybe_smooth.items():
        rows.append((f"  {name}", f"{value:.5g} at iteration {iteration}"))
    print(table(rows))
    if args.arrays:
        print()
        print(table((key, f"{a.dtype} {list(a.shape)}") for key, a in arrays.items()))
    return 0
