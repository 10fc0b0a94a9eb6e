"""Train the model that a YAML config describes."""

import argparse
import json
from contextlib import redirect_stdout
from pathlib import Path

from neutral_train.cli.relaunch import relaunch
from neutral_train.distributed import init_distributed
from neutral_train.distributed.connection import place
from neutral_train.errors import ConfigError, UsageError
from neutral_train.utils.checks import check_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG")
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
    from neutral_train.config.yaml_file import read_document
    from neutral_train.recipes.config import Config
    from neutral_train.recipes.tasks import task_of

    options = {"backend": args.backend, "work_dir": args.work_dir}
    overrides = [f"{key}={json.dumps(v, ensure_ascii=False)}" for key, v in options.items() if v]
    document = read_document(args.config)
    if not document.data and not args.overrides:
        raise ConfigError(f"{args.config} holds no settings. See examples/digits.yaml for a start.")
    config = Config(document, [*args.overrides, *overrides], resume=args.resume, fresh=args.fresh)
    task = task_of(config)
    if check_int("--nproc", args.nproc, 1) > 1 and place().launcher is None:
        with redirect_stdout(None):  # A bad config gets one message, not one from each rank.
            task.build(config, Path(args.config).stem)
        relaunch(args.nproc, args.argv)
    if args.nproc not in (1, num_ranks := init_distributed()[2]):
        raise UsageError(
            f"--nproc is {args.nproc}, but the launcher started {num_ranks}. Leave it out."
        )
    trainer = task.build(config, Path(args.config).stem)
    trainer.train(args.resume, auto_resume=not args.fresh)
    if outcome := task.outcome(trainer):
        print(outcome)
    print(f"Checkpoints, logs and the resolved config are in {trainer.work_dir}")
    return 0
