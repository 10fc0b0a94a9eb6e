"""Tools that name the cause of a failure, on either backend. They leave the model as it was."""

from neutral_train.debug.conv_arithmetic import output_size
from neutral_train.debug.curvature import Curvature, hessian
from neutral_train.debug.devices import check_devices
from neutral_train.debug.diagnosis import Diagnosis, diagnose
from neutral_train.debug.events import Events, read_events
from neutral_train.debug.finding import Finding
from neutral_train.debug.lr_finder import find_lr
from neutral_train.debug.memory import MemoryReport, memory_report
from neutral_train.debug.model_summary import Summary, summary
from neutral_train.debug.nonfinite import find_nonfinite
from neutral_train.debug.range_test import RangeTest
from neutral_train.debug.saved_batch import load_batch
from neutral_train.debug.shapes import infer_shapes
from neutral_train.debug.synchronous import synchronous_mode
from neutral_train.debug.watch_hook import WatchHook
from neutral_train.debug.watcher import Watch, watch

__all__ = [
    "Curvature",
    "Diagnosis",
    "Events",
    "Finding",
    "MemoryReport",
    "RangeTest",
    "Summary",
    "Watch",
    "WatchHook",
    "check_devices",
    "diagnose",
    "find_lr",
    "find_nonfinite",
    "hessian",
    "infer_shapes",
    "load_batch",
    "memory_report",
    "output_size",
    "read_events",
    "summary",
    "synchronous_mode",
    "watch",
]
