"""Code that runs at fixed points of training."""

from neutral_train.hooks.base import HookBase
from neutral_train.hooks.checkpoint_hook import CheckpointHook
from neutral_train.hooks.distributed_hook import DistributedHook
from neutral_train.hooks.eval_hook import EvalHook
from neutral_train.hooks.logger_hook import LoggerHook
from neutral_train.hooks.lr_update_hook import LRUpdateHook

__all__ = [
    "CheckpointHook",
    "DistributedHook",
    "EvalHook",
    "HookBase",
    "LRUpdateHook",
    "LoggerHook",
]
