"""One Trainer for PyTorch and MXNet/Gluon models. Importing this package loads no framework."""

import importlib as _importlib
import typing as _typing

from neutral_train import (
    data,
    distributed,
    errors,
    gpickle,
    hooks,
    loggers,
    optim,
    schedules,
    weights,
)
from neutral_train._version import __version__
from neutral_train.checkpoint.reader import SavedRun, read_checkpoint
from neutral_train.config_parser import ConfigArgumentParser, save_args
from neutral_train.distributed import (
    all_gather,
    barrier,
    gather,
    get_rank,
    get_world_size,
    init_distributed,
    is_main_process,
    reduce_dict,
    setup_print_for_distributed,
)
from neutral_train.engine.evaluation import evaluate
from neutral_train.engine.out_of_memory import safe_run, torch_safe_run
from neutral_train.engine.placement import get_device, to_device
from neutral_train.engine.prediction import predict
from neutral_train.history_buffer import HistoryBuffer
from neutral_train.hooks import (
    BestCheckpointHook,
    CheckpointHook,
    DistributedHook,
    EarlyStoppingHook,
    EMAHook,
    EvalHook,
    HookBase,
    LoggerHook,
    LRUpdateHook,
)
from neutral_train.logger import setup_logger
from neutral_train.lr_scheduler import GradualWarmupScheduler, LRWarmupScheduler
from neutral_train.misc import collect_env, set_random_seed, symlink, verbose_print
from neutral_train.trainer import MetricStorage, RunState, Trainer
from neutral_train.weights import (
    export_onnx,
    export_weights,
    freeze_module,
    get_trainable_parameters,
    load_weights,
    set_value,
    unfreeze_module,
)

if _typing.TYPE_CHECKING:
    from neutral_train import debug, parity, testing

__all__ = [
    "BestCheckpointHook",
    "CheckpointHook",
    "ConfigArgumentParser",
    "DistributedHook",
    "EMAHook",
    "EarlyStoppingHook",
    "EvalHook",
    "GradualWarmupScheduler",
    "HistoryBuffer",
    "HookBase",
    "LRUpdateHook",
    "LRWarmupScheduler",
    "LoggerHook",
    "MetricStorage",
    "RunState",
    "SavedRun",
    "Trainer",
    "__version__",
    "all_gather",
    "barrier",
    "collect_env",
    "data",
    "debug",
    "distributed",
    "errors",
    "evaluate",
    "export_onnx",
    "export_weights",
    "freeze_module",
    "gather",
    "get_device",
    "get_rank",
    "get_trainable_parameters",
    "get_world_size",
    "gpickle",
    "hooks",
    "init_distributed",
    "is_main_process",
    "load_weights",
    "loggers",
    "optim",
    "parity",
    "predict",
    "read_checkpoint",
    "reduce_dict",
    "safe_run",
    "save_args",
    "schedules",
    "set_random_seed",
    "set_value",
    "setup_logger",
    "setup_print_for_distributed",
    "symlink",
    "testing",
    "to_device",
    "torch_safe_run",
    "unfreeze_module",
    "verbose_print",
    "weights",
]


if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> _typing.Any:
        if name in ("debug", "parity", "testing"):  # Training has no use for these.
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
