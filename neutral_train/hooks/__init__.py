"""Code that runs at fixed points of training."""

from neutral_train.hooks.base import HookBase
from neutral_train.hooks.best_checkpoint_hook import BestCheckpointHook
from neutral_train.hooks.checkpoint_hook import CheckpointHook
from neutral_train.hooks.distributed_hook import DistributedHook
from neutral_train.hooks.early_stopping_hook import EarlyStoppingHook
from neutral_train.hooks.ema_hook import EMAHook
from neutral_train.hooks.eval_hook import EvalHook
from neutral_train.hooks.logger_hook import LoggerHook
from neutral_train.hooks.lr_update_hook import LRUpdateHook

__all__ = [
    "BestCheckpointHook",
    "CheckpointHook",
    "DistributedHook",
    "EMAHook",
    "EarlyStoppingHook",
    "EvalHook",
    "HookBase",
    "LRUpdateHook",
    "LoggerHook",
]
