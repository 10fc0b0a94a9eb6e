"""Train a small CNN on handwritten digits with every installed backend."""

import argparse
from pathlib import Path
from typing import Any

from neutral_train.backend.registry import frameworks, get_backend, unavailable_reason
from neutral_train.errors import MissingDependencyError
from neutral_train.trainer import Trainer
from neutral_train.utils.text import table

_RECIPE: dict[str, Any] = {
    "model": {"name": "cnn"},
    "data": {"name": "digits", "batch_size": 32},
    "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 1e-4},
    "schedule": {"name": "cosine"},
    "trainer": {"max_epochs": 10, "by_epoch": False, "warmup_t": 45, "max_num_checkpoints": 1},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="torch or mxnet (default: every one that is installed)")
    parser.add_argument(
        "--work-dir", default="work_dir/demo", metavar="DIR", help="default: %(default)s"
    )


def run(args: argparse.Namespace) -> int:
    trainers, notes, num_broken = {}, [], 0
    for name in [args.backend] if args.backend else frameworks():
        if not args.backend and (reason := unavailable_reason(frameworks()[name])):
            notes.append(reason)
            continue
        try:
            get_backend(name)
        except MissingDependencyError as error:
            notes.append(str(error))
            num_broken += 1
            continue
        trainers[name] = _train(name, Path(args.work_dir, name))
    if not trainers:
        raise MissingDependencyError(" ".join(notes))
    _print_table(trainers)
    print(*notes, f"Checkpoints and logs are in {args.work_dir}", sep="\n")
    if len(trainers) > 1:
        from neutral_train.cli.demo_hand_over import show_hand_over

        print()
        first, *_, last = trainers
        show_hand_over(last, first, Path(args.work_dir, "hand-over"))
    return 1 if num_broken else 0


def _train(backend: str, work_dir: Path) -> Trainer:
    from neutral_train.config.yaml_file import Document
    from neutral_train.recipes.config import Config
    from neutral_train.recipes.run import Run

    recipe = {**_RECIPE, "backend": backend, "work_dir": str(work_dir)}
    trainer = Run(Config(Document("the demo", recipe))).trainer
    trainer.train(auto_resume=False)
    print()
    return trainer


def _print_table(trainers: dict[str, Trainer]) -> None:
    from neutral_train.recipes.classification.scoring import ACCURACY

    rows = [("Backend", "Held-out accuracy", "Training time", "Images a second")]
    for name, trainer in trainers.items():
        seconds = trainer.metric_storage["iter_time"].global_sum
        num_images = len(trainer.data_loader.dataset) * trainer.max_epochs
        title, accuracy = frameworks()[name].title, trainer.metric_storage[ACCURACY].latest
        rows.append((title, f"{accuracy:.1%}", f"{seconds:.1f} s", f"{num_images / seconds:,.0f}"))
    print(table(rows, right=(1, 2, 3)), end="\n\n")
