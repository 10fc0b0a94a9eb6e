"""One Trainer for PyTorch and MXNet/Gluon models. Importing this package loads no framework."""

from neutral_train import data, errors, gpickle, hooks, optim, schedules
from neutral_train._version import __version__
from neutral_train.config_parser import ConfigArgumentParser, save_args
from neutral_train.engine._evaluation import evaluate
from neutral_train.history_buffer import HistoryBuffer
from neutral_train.hooks import (
    CheckpointHook,
    DistributedHook,
    EvalHook,
    HookBase,
    LoggerHook,
    LRUpdateHook,
)
from neutral_train.logger import setup_logger
from neutral_train.lr_scheduler import GradualWarmupScheduler, LRWarmupScheduler
from neutral_train.misc import collect_env, set_random_seed, symlink, verbose_print
from neutral_train.trainer import MetricStorage, Trainer

__all__ = [
    "CheckpointHook",
    "ConfigArgumentParser",
    "DistributedHook",
    "EvalHook",
    "GradualWarmupScheduler",
    "HistoryBuffer",
    "HookBase",
    "LRUpdateHook",
    "LRWarmupScheduler",
    "LoggerHook",
    "MetricStorage",
    "Trainer",
    "__version__",
    "collect_env",
    "data",
    "errors",
    "evaluate",
    "gpickle",
    "hooks",
    "optim",
    "save_args",
    "schedules",
    "set_random_seed",
    "setup_logger",
    "symlink",
    "verbose_print",
]
