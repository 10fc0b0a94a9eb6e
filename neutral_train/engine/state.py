"""Everything that a run consists of, in one object."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

from neutral_train.backend.contracts import Backend, Model, Optimizer
from neutral_train.distributed.strategy import Strategy
from neutral_train.engine.batch_weight import BatchWeight
from neutral_train.engine.frozen_state import FrozenState
from neutral_train.engine.guard import Guard
from neutral_train.engine.hook_list import HookList
from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.objective import Objective
from neutral_train.engine.progress import Progress
from neutral_train.engine.seeding import Seeding
from neutral_train.engine.stream import BatchStream
from neutral_train.loggers import Logger
from neutral_train.loggers.settings_file import FILE_NAME
from neutral_train.lr_scheduler import LRWarmupScheduler
from neutral_train.utils.files import StrPath


class Phase(Enum):
    IDLE = auto()  # Outside `train`.
    LOADING = auto()  # `train` is looking for its checkpoint, on every rank.
    BETWEEN_UPDATES = auto()
    BEFORE_UPDATE = auto()  # In the hooks around the batches that lead to an update.
    STEP = auto()  # In `train_one_iter`.
    AFTER_UPDATE = auto()  # Until every hook has seen the update.
    FAILED = auto()  # The ranks meet no more.


@dataclass(eq=False, kw_only=True)
class RunState:
    """The state of a run, as `trainer.run_state`. The loop changes it, and hooks read it.

    Attributes:
        backend: Its `arrays` copy, convert and update the arrays of the model's framework.
        model: The model behind an interface that is the same on every backend. `native` is yours.
        optimizers: The same for the optimizers.
        schedulers: Each optimizer's schedule, with its warmup.
        progress: The counters and limits.
        stream: The data loader, and the place in it.
        metrics: What has been logged.
        hooks: The registered hooks, in the order that they run.
        strategy: `rank`, `world_size` and `all_gather`.
        work_dir: The run's folder, or None.
        start_iter: The iteration that this call of `train` started from.
        superseded_dir: Where this call of `train` has moved an earlier run, if anywhere.
        loggers: Those that the Trainer was given.
        settings: What `train` saves in `work_dir` and gives to the loggers. Add your own to it.

    The other attributes are the library's own.
    """

    backend: Backend
    model: Model
    optimizers: list[Optimizer]
    schedulers: list[LRWarmupScheduler]
    progress: Progress
    stream: BatchStream
    metrics: MetricStorage = field(default_factory=MetricStorage)
    hooks: HookList = field(default_factory=HookList)
    strategy: Strategy
    work_dir: str | None
    start_iter: int = 0
    superseded_dir: Path | None = None
    loggers: list[Logger]
    settings: dict[str, Any] = field(default_factory=dict)

    arguments: dict[str, Any]  # The Trainer's, as they were given.
    settings_file: str = FILE_NAME
    checkpoint_frozen: bool
    objective: Objective
    batch_weight: BatchWeight
    guard: Guard
    clip_grad_norm: float
    clip_grad_value: float
    seeding: Seeding
    frozen: FrozenState
    max_time: float  # In seconds, for each call of `train`.
    declared_settings: dict[str, Any] = field(default_factory=dict)  # By a recipe, for the record.

    phase: Phase = Phase.IDLE
    is_evaluating: bool = False
    stop_requested: bool = False
    checkpoint_requested: bool = False
    is_watched: bool = True  # See engine/loop.py.
    read_late_metrics: Callable[[], None] = field(default_factory=lambda: lambda: None)

    def current_metrics(self) -> MetricStorage:
        """Return `metrics`, with any values that the device still held."""
        self.read_late_metrics()
        return self.metrics

    @property
    def has_ended(self) -> bool:
        """Whether the run has reached its limit, or has stopped early for good."""
        if self.progress.unfinished is not None:
            return False
        return self.progress.is_finished or self.hooks.has_ended_run(self.hooks.state_dict())

    @property
    def how_to_continue(self) -> str:
        """A sentence for the log, after a stop."""
        if self.work_dir is None:
            return "Nothing is saved, as work_dir is None. To continue, call train() again."
        return "Run it again to continue."

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model is in evaluation mode, with the weights that the hooks put in it."""
        with self.model.evaluating(), ExitStack() as scopes:
            for hook in self.hooks:
                scopes.enter_context(hook.evaluation_scope())
            self.is_evaluating = True
            try:
                yield
            finally:
                self.is_evaluating = False


class TrainerLike(Protocol):
    """A Trainer, for the code below it. These are the methods that a subclass may override."""

    run_state: RunState

    def train_one_iter(self) -> None: ...
    def save_checkpoint(self, file_name: StrPath) -> None: ...
    def load_checkpoint(self, path: StrPath | None = None, auto_resume: bool = False) -> None: ...
    def __getattr__(self, name: str) -> Any: ...
