"""Tools that name the cause of a failure, on either backend. Looking changes nothing."""

from neutral_train.debug._devices import check_devices
from neutral_train.debug._diagnose import Diagnosis, diagnose
from neutral_train.debug._events import Events, read_events
from neutral_train.debug._finding import Finding
from neutral_train.debug._hessian import Curvature, hessian
from neutral_train.debug._memory import MemoryReport, memory_report
from neutral_train.debug._nonfinite import find_nonfinite
from neutral_train.debug._output_size import output_size
from neutral_train.debug._saved_batch import load_batch
from neutral_train.debug._shapes import infer_shapes
from neutral_train.debug._summary import Summary, summary
from neutral_train.debug._synchronous import synchronous_mode
from neutral_train.debug._watch import Watch, watch
from neutral_train.debug._watch_hook import WatchHook

__all__ = [
    "Curvature",
    "Diagnosis",
    "Events",
    "Finding",
    "MemoryReport",
    "Summary",
    "Watch",
    "WatchHook",
    "check_devices",
    "diagnose",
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
