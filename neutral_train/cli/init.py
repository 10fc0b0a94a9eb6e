"""Write a task's config, with its comments, for you to edit."""

import argparse
import shlex
from pathlib import Path

from neutral_train.errors import UsageError
from neutral_train.recipes.registry import get_task
from neutral_train.utils.files import write_text, writing
from neutral_train.utils.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="TASK", help="such as classification or centernet")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: TASK.yaml")


def run(args: argparse.Namespace) -> int:
    text = get_task(args.task).config_file.read_text(encoding="utf-8")
    if (path := args.output or Path(f"{args.task}.yaml")).exists():
        raise UsageError(f"{path} exists already. Name another file with -o.")
    with writing(path):
        write_text(path, text)
    print(
        printable(f"Wrote {path}. Edit it, then run: neutral-train train {shlex.quote(str(path))}")
    )
    return 0
