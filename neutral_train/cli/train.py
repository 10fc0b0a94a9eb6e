"""Train the model that a YAML config describes, or a task with its own config."""

import argparse
import json
from contextlib import redirect_stdout
from pathlib import Path

from neutral_train.cli.relaunch import relaunch
from neutral_train.config.yaml_file import read_document
from neutral_train.distributed import init_distributed
from neutral_train.distributed.connection import place
from neutral_train.errors import ConfigError, UsageError
from neutral_train.recipes import Config
from neutral_train.recipes.registry import get_task
from neutral_train.recipes.run import Run
from neutral_train.utils.allocator import keep_freed_memory
from neutral_train.utils.checks import check_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a file, or a task such as classification or centernet"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for example optimizer.lr=0.01"
    )
    parser.add_argument("--backend", help="torch or mxnet (default: the first that is installed)")
    parser.add_argument("--work-dir", metavar="DIR", help="default: work_dir/CONFIG-BACKEND")
    parser.add_argument(
        "--nproc",
        type=int,
        default=1,
        metavar="N",
        help="start N processes with torchrun or mpiexec",
    )
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--resume",
        metavar="PATH",
        help="continue this checkpoint or run under the present settings",
    )
    start.add_argument(
        "--fresh", action="store_true", help="set the folder's run aside, and start again"
    )


def run(args: argparse.Namespace) -> int:
    config = _read_config(args)
    if check_int("--nproc", args.nproc, 1) > 1 and place().launcher is None:
        with redirect_stdout(None):  # A bad config gets one message, not one from each rank.
            Run(config)
        relaunch(args.nproc, args.argv)
    if args.nproc not in (1, num_ranks := init_distributed()[2]):
        raise UsageError(
            f"--nproc is {args.nproc}, but the launcher started {num_ranks}. Leave it out."
        )
    prepared = Run(config)
    keep_freed_memory()  # Not in the Trainer: there the process is the user's.
    prepared.trainer.train(args.resume, auto_resume=not args.fresh)
    print(prepared.outcome())
    return 0


def _read_config(args: argparse.Namespace) -> Config:
    options = {"backend": args.backend, "work_dir": args.work_dir}
    overrides = [f"{key}={json.dumps(v, ensure_ascii=False)}" for key, v in options.items() if v]
    is_task = args.config.isidentifier() and not Path(args.config).is_file()
    document = read_document(get_task(args.config).config_file if is_task else args.config)
    if not document.data and not args.overrides:
        raise ConfigError(f"{args.config} holds no settings. `neutral-train init` writes a start.")
    config = Config(document, [*args.overrides, *overrides], resume=args.resume, fresh=args.fresh)
    if is_task:
        config.name, config.folder = args.config, Path()
    return config
