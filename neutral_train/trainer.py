"""The Trainer: it checks its arguments, wires the parts together and delegates to them."""

import logging
import math
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

from neutral_train.backend.registry import backend_of, backend_of_model
from neutral_train.checkpoint.experiment.record import Experiment
from neutral_train.checkpoint.manager import Checkpointer
from neutral_train.checkpoint.restore import IncompatibleCheckpoint, Restorer
from neutral_train.data.splitting import common_seed, share_of
from neutral_train.distributed.connection import place, world
from neutral_train.engine.batch_weight import BatchWeight, WeightFunction
from neutral_train.engine.frozen_state import FrozenState
from neutral_train.engine.guard import Guard
from neutral_train.engine.hook_list import HookList
from neutral_train.engine.loop import Loop
from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.mixed_precision import precision_for
from neutral_train.engine.objective import LossFunction, Objective
from neutral_train.engine.parallel.checkpointer import ParallelCheckpointer
from neutral_train.engine.parallel.loop import ParallelLoop
from neutral_train.engine.parallel.step import ParallelStep
from neutral_train.engine.placement import Placement
from neutral_train.engine.run import run_training
from neutral_train.engine.schedule_unit import counts_epochs
from neutral_train.engine.seeding import Seeding
from neutral_train.engine.step import Clipping, Step
from neutral_train.errors import UsageError
from neutral_train.hooks import CheckpointHook, DistributedHook, HookBase, LoggerHook, LRUpdateHook
from neutral_train.loggers.images import to_pixels
from neutral_train.lr_scheduler import LRWarmupScheduler
from neutral_train.utils.checks import check_bool, check_int
from neutral_train.utils.files import StrPath
from neutral_train.utils.fixed_attribute import FixedAttribute

__all__ = ["MetricStorage", "Trainer"]

_log = logging.getLogger("neutral_train")


class Trainer:
    """Trains a PyTorch or Gluon model. The backend follows from the model's class.

    Args:
        model: A `torch.nn.Module` or a Gluon block.
        optimizer: The framework's own, left to its own rule, or a spec from `nt.optim`.
        lr_scheduler: None, the framework's own, or one from `nt.schedules`.
        data_loader: Any iterable of batches. Arrays may be nested in any container.
        unpack_batch_dict: Call `model(**batch)` rather than `model(batch)`.
        max_epochs, max_iters: Exactly one is positive. Periods count in that unit.
        work_dir: Where checkpoints, logs and metrics go.
        max_num_checkpoints: How many periodic checkpoints to keep. None keeps all.
        checkpoint_period: None saves each epoch, or with `max_iters` every ten minutes. 0 saves
            only at the end, on a stop and on a failure.
        log_period: In iterations. 0 logs at the end of each epoch and of the run only.
        clip_grad_norm, clip_grad_value: Limits on the gradients, applied in that order. 0 is off.
        by_epoch: Whether the schedule counts epochs or updates. None takes epochs, unless the
            schedule's kind or length shows that it was made for updates.
        warmup_t, warmup_by_epoch, warmup_mode, warmup_init_lr, warmup_factor:
            See `LRWarmupScheduler`.
        loss_fn: None if the model returns the loss. Else the loss is
            `loss_fn(model(batch[0]), *batch[1:])`; "cross_entropy", "mse", "l1" and
            "bce_with_logits" are built in. A loss is a scalar, a vector with one value per
            sample, a dict of those, or an output with a `loss` field.
        device: None leaves the model where it is. Else "auto", "cpu", "cuda:1", "gpu:1" or a
            native device.
        seed: Seeds Python, NumPy and the frameworks when the run starts, and a Loader that has no
            seed of its own.
        accumulate: Batches for each update.
        batch_weight: `f(batch)` is what the batch's loss is a mean over, for accumulation and
            ranks. None counts the labels that the loss does not ignore, else the samples.
        enable_amp, amp_dtype: Mixed precision in "float16" or "bfloat16". None picks the best
            for the device.
        compile: `torch.compile`, or hybridize with static memory.
        on_nonfinite: "raise" or "skip", when a loss or a gradient is NaN or infinite. Either
            way the weights and statistics stay as they were.
    """

    model = FixedAttribute[Any](lambda trainer: trainer._model.native)
    optimizer = FixedAttribute[Any](lambda trainer: trainer._optimizer.native)
    data_loader = FixedAttribute[Any](lambda trainer: trainer._loop.stream.loader)
    metric_storage = FixedAttribute[MetricStorage](
        lambda trainer: trainer._metric_storage,
        "Change it in place, with `clear` or `load_state_dict`.",
    )

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        lr_scheduler: Any,
        data_loader: Any,
        unpack_batch_dict: bool = False,
        max_epochs: int = 0,
        max_iters: int = 0,
        work_dir: StrPath = "work_dir",
        max_num_checkpoints: int | None = None,
        checkpoint_period: int | None = None,
        log_period: int = 50,
        clip_grad_norm: float = 0.0,
        enable_amp: bool = False,
        by_epoch: bool | None = None,
        warmup_t: int = 0,
        warmup_by_epoch: bool = False,
        warmup_mode: str = "fix",
        warmup_init_lr: float = 0.0,
        warmup_factor: float = 0.0,
        *,
        loss_fn: LossFunction = None,
        device: Any = None,
        seed: int | None = None,
        accumulate: int = 1,
        batch_weight: WeightFunction = None,
        amp_dtype: str | None = None,
        clip_grad_value: float = 0.0,
        compile: bool = False,
        on_nonfinite: str = "raise",
    ) -> None:
        self.work_dir = os.fspath(work_dir)
        self._metric_storage = MetricStorage()
        self.start_iter = 0
        self._backend = backend_of_model(model)
        seed = None if seed is None else check_int("seed", seed)
        self._ranks, self._launch = world(), place()
        is_parallel = self._ranks.world_size > 1
        self._seeding = Seeding(seed, [self._backend, backend_of(data_loader)], self._ranks.rank)
        self._hooks = HookList()
        self._loop = (ParallelLoop if is_parallel else Loop)(
            data_loader,
            share_of(data_loader, self._ranks, must_split=True),
            max_epochs,
            max_iters,
            accumulate,
            self._hooks,
            self._metric_storage,
            self._seeding,
            lambda: self.lr_scheduler,
        )
        self._loop.stream.set_seed(common_seed(seed or 0, data_loader, self._ranks))
        self._progress = self._loop.progress
        self._is_training = False
        self._set_aside_to: Path | None = None  # By this call of `train`.
        self._holds_a_run = False  # Loaded or trained in memory, so the folder is not consulted.

        self._model = self._backend.model(model)
        if device is not None:
            self._move_to(self._backend.arrays.resolve_device(device), loss_fn)
        self._placement = Placement.for_model(
            self._backend.arrays, self._model, loss_fn is not None
        )
        self._optimizer = self._backend.optimizer(optimizer, self._model)
        self._precision = precision_for(self._backend, self._model, enable_amp, amp_dtype)
        self._step = (ParallelStep if is_parallel else Step)(
            Objective(self._backend, self._model, self._precision, loss_fn, unpack_batch_dict),
            BatchWeight(self._backend, self._model, loss_fn, batch_weight),
            self._optimizer,
            Guard(on_nonfinite, self._precision.low_type),
            self._progress,
            self._metric_storage,
            Clipping(clip_grad_norm, clip_grad_value),
            after_backward=lambda: self._hooks.call("after_backward"),
        )
        if check_bool("compile", compile):
            self._model.compile()
        if isinstance(self._loop, ParallelLoop):
            self._loop.connect(self._ranks)  # Before the schedule, which needs an epoch's length.
        warmup = (warmup_t, warmup_by_epoch, warmup_mode, warmup_init_lr, warmup_factor)
        self.lr_scheduler = self._new_scheduler(lr_scheduler, by_epoch, *warmup)
        self._checkpointer = (ParallelCheckpointer if is_parallel else Checkpointer)(
            lambda: Path(self.ckpt_dir),
            self._backend,
            self._model,
            self._optimizer,
            lambda: self.lr_scheduler,
            self._loop,
            self._step,
            self._metric_storage,
            self._hooks,
            self._launch,
            Experiment(self, optimizer, seed),
            FrozenState(self._model),
        )
        if is_parallel:
            self._connect(self._loop, self._step, self._checkpointer)
        if max_num_checkpoints is not None:
            check_int("max_num_checkpoints", max_num_checkpoints, 1)
        if checkpoint_period is not None:
            checkpoint_period = check_int("checkpoint_period", checkpoint_period)
        for hook in (
            LRUpdateHook(),
            DistributedHook(),
            CheckpointHook(checkpoint_period, max_num_checkpoints),
            LoggerHook(check_int("log_period", log_period), tb_log_dir=None),
        ):
            self._hooks.add(hook, self, is_default=True)

    def _connect(self, loop: Any, step: Any, checkpointer: Any) -> None:
        loop.checkpointer = checkpointer
        checkpointer.connect(self._ranks)
        step.connect(self._ranks, self._backend, self._model, loop.stream)

    def _move_to(self, device: Any, loss_fn: LossFunction) -> None:
        self._model.move_to(device)
        if self._backend.is_model(loss_fn):  # It may hold class weights.
            self._backend.model(loss_fn).move_to(device)

    def _new_scheduler(self, scheduler: Any, by_epoch: Any, *warmup: Any) -> LRWarmupScheduler:
        rates = self._optimizer.rates
        if isinstance(scheduler, LRWarmupScheduler):
            if warmup[0]:
                raise UsageError("lr_scheduler has a warmup of its own: leave warmup_t out.")
            scheduler._attach(rates)
            return scheduler
        if (attached := rates.attached_scheduler()) is not None:
            if scheduler is not None and scheduler is not attached:
                raise UsageError(
                    "The optimizer already has a scheduler, and lr_scheduler is another. Keep one."
                )
            scheduler, by_epoch = attached, False
        updates_per_epoch = self.epoch_len and math.ceil(self.epoch_len / self._progress.accumulate)
        unit = counts_epochs(scheduler, self._progress) if by_epoch is None else by_epoch
        warmed = LRWarmupScheduler(scheduler, unit, updates_per_epoch, *warmup, optimizer=rates)
        warmed._chooses_unit = by_epoch is None
        return warmed

    @property
    def model_or_module(self) -> Any:
        """The model without wrappers such as DistributedDataParallel."""
        return self._model.unwrapped

    @cached_property  # Not a plain property: a subclass may keep a `device` of its own.
    def device(self) -> Any:
        return self._model.device

    @property
    def lr(self) -> float:
        """The first parameter group's rate."""
        return self._optimizer.rates.get_rates()[0]

    @property
    def train_by_epoch(self) -> bool:
        return self._progress.by_epoch

    @property
    def max_epochs(self) -> int:
        return self._progress.max_epochs

    @max_epochs.setter
    def max_epochs(self, value: int) -> None:
        self._progress.set_limits(value, 0)

    @property
    def max_iters(self) -> int:
        """The length of the run in iterations. 0 for epochs of a stream with no length."""
        return self._progress.total_iters or 0

    @max_iters.setter
    def max_iters(self, value: int) -> None:
        self._progress.set_limits(0, value)

    @property
    def epoch_len(self) -> int | None:
        """The number of batches in a pass, or None for a stream with no length."""
        return self._progress.epoch_len

    @property
    def cur_iter(self) -> int:
        return self._progress.cur_iter

    @property
    def cur_epoch(self) -> int:
        return self._progress.cur_epoch

    @property
    def inner_iter(self) -> int:
        return self._progress.inner_iter

    @property
    def ckpt_dir(self) -> str:
        return os.path.join(self.work_dir, "checkpoints")

    @property
    def tb_log_dir(self) -> str:
        return os.path.join(self.work_dir, "tb_logs")

    @property
    def hook_info(self) -> list[str]:
        """The hooks' class names, in the order that they run."""
        return [hook.class_name for hook in self._hooks]

    def register_hook(self, hook: HookBase) -> None:
        """Add a hook. One of a default hook's class replaces that default."""
        self._hooks.add(hook, self)

    def register_hooks(self, hooks: Iterable[HookBase | None]) -> None:
        """Add several hooks. None is passed over, for hooks that depend on a condition."""
        for hook in hooks:
            if hook is not None:
                self.register_hook(hook)

    def log(self, iter: int | None = None, smooth: bool = True, **values: Any) -> None:
        """Record numbers, or either framework's scalars, at `iter` or the current iteration."""
        self._metric_storage.update(self.cur_iter if iter is None else iter, smooth, **values)

    def log_image(
        self,
        tag: str,
        image: Any,
        iter: int | None = None,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Write an image, or a batch as a grid, to TensorBoard.

        The layout (such as "CHW" or "NHWC") and the range (0..1 or 0..255) are recognised unless
        given. Values outside both ranges are stretched from their least to their greatest.
        """
        pixels = to_pixels(image, layout, value_range)
        if self._ranks.rank:
            return
        with self._hooks.first(LoggerHook)._tensorboard() as writer:
            writer.add_image(
                tag, pixels, self.cur_iter if iter is None else iter, dataformats="HWC"
            )

    def next_batch(self) -> Any:
        """Return the next batch, on the model's device. For use in `train_one_iter`."""
        started = perf_counter()
        batch = self._placement(on_host := self._loop.stream.next_batch())
        self._seeding.derive_next()
        is_final = type(self).next_batch is Trainer.next_batch  # A subclass may change the labels.
        self._step.note_batch(batch, on_host if is_final else None)
        self._metric_storage._record("data_time", perf_counter() - started, self._progress.cur_iter)
        return batch

    def train_one_iter(self) -> None:
        """Train on one batch. Override this for a step of your own: the loop does the counting."""
        self._step.run(self.next_batch())

    @property
    def _has_own_step(self) -> bool:
        return getattr(self.train_one_iter, "__func__", None) is not Trainer.train_one_iter

    def average_gradients(self) -> None:
        """In your own step, average the gradients over the ranks. `optimizer.step` does it too."""
        self._step.average_gradients()

    def request_stop(self) -> None:
        """Finish this update, save a checkpoint and return from `train`, on every rank."""
        self._loop.request_stop()
        self._loop.set_deadline()

    def train(
        self, resume_from_checkpoint: StrPath | None = None, auto_resume: bool = True
    ) -> None:
        """Train to the limit.

        SIGTERM, SIGUSR1, SIGHUP and the first Ctrl-C finish the update, save, and raise
        `TrainingInterrupted`, which exits with 128 plus the signal's number.

        Args:
            resume_from_checkpoint: A checkpoint or a run's folder, to continue under the present
                settings.
            auto_resume: Continue the run in `work_dir` if it is this experiment. Another one is
                set aside if it is finished, and else is an error. False always sets it aside.
        """
        if self._is_training:
            raise UsageError("train() is already running on this Trainer.")
        run_training(self, resume_from_checkpoint, auto_resume)

    def save_checkpoint(self, file_name: StrPath) -> None:
        """Save the whole run as `ckpt_dir/file_name`. Inside an update, the save waits for it."""
        self._checkpointer.folder(rescan=not self._is_training)
        self._loop.when_updated(lambda: self._checkpointer.save(os.fspath(file_name)))

    def load_checkpoint(
        self, path: StrPath | None = None, auto_resume: bool = False, *, weight_map: Any = None
    ) -> None:
        """Load `path`, a file or a run's folder; or with `auto_resume` this experiment's newest.

        The file may come from a twin on the other backend. Names that do not pair by themselves
        need a `weight_map`: a `nt.parity.WeightMap` in either direction, its file, or a dict.
        """
        saver = self._checkpointer
        if (checkpoint := saver.find(path, auto_resume, rescan=not self._is_training)) is None:
            return
        try:
            Restorer(saver, checkpoint).load(weight_map)
        except (
            IncompatibleCheckpoint
        ):  # The record cannot tell that of a model on the other backend.
            was_found = path is None and saver.is_starting and "experiment" in checkpoint.tree
            if not was_found or saver.has_work_left(checkpoint):
                raise
            saver.reason_to_set_aside = "It is another experiment: its model or optimizer differs."
            return
        self._holds_a_run, saver.wrote_the_newest = True, path is None
        self.start_iter = self._progress.num_iters_completed
        _log.info("Resuming from %s at iteration %d.", checkpoint.path, self.start_iter)
