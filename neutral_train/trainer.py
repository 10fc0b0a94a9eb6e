"""The Trainer: it checks its arguments, builds a `RunState` and delegates to the engine."""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from neutral_train.backend.bridges import backend_for, resolve_device
from neutral_train.backend.registry import backend_of
from neutral_train.checkpoint.manager import CheckpointManager
from neutral_train.data.sharding import common_seed, shard_loader
from neutral_train.distributed.connection import place, world
from neutral_train.distributed.data_parallel import DataParallel
from neutral_train.distributed.sharded import Sharded
from neutral_train.distributed.strategy import SingleProcess, Strategy
from neutral_train.engine.batch_weight import BatchWeight, WeightFunction
from neutral_train.engine.experiment import Experiment
from neutral_train.engine.frozen_state import FrozenState
from neutral_train.engine.guard import Guard
from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.mixed_precision import precision_for
from neutral_train.engine.named_states import named_states
from neutral_train.engine.objective import LossFunction, Objective
from neutral_train.engine.optimizer_setup import build_optimizers, is_list
from neutral_train.engine.progress import Progress
from neutral_train.engine.resume import Resumer
from neutral_train.engine.run import Run
from neutral_train.engine.run_settings import describe_run
from neutral_train.engine.saving import Saver
from neutral_train.engine.scheduler_setup import build_schedulers, fit_to_run
from neutral_train.engine.seeding import Seeding
from neutral_train.engine.state import Phase, RunState, TrainerLike
from neutral_train.engine.state_attribute import StateAttribute
from neutral_train.engine.step import TrainStep
from neutral_train.engine.stream import BatchStream
from neutral_train.engine.window import SeenBatch
from neutral_train.errors import UsageError
from neutral_train.hooks import CheckpointHook, DistributedHook, HookBase, LoggerHook, LRUpdateHook
from neutral_train.hooks.base import check_hook
from neutral_train.loggers.base import Logger, check_loggers
from neutral_train.loggers.images import to_pixels
from neutral_train.utils.checks import check_bool, check_int, check_number, type_name
from neutral_train.utils.files import StrPath
from neutral_train.utils.nested import own_entries

__all__ = ["MetricStorage", "RunState", "Trainer"]

_STEP = ("train_one_iter", "next_batch", "forward_scope", "compute_loss", "backward", "update")


def _as_given(state: RunState, items: list[Any]) -> Any:
    return items if is_list(state.arguments["optimizer"]) else items[0]


def _path(folder: StrPath | None) -> Path | None:
    return None if folder is None else Path(folder)


def _setter(name: str) -> Callable[[RunState, Any], None]:
    return lambda state, value: setattr(state, name, value)


class Trainer:
    """Trains a PyTorch or Gluon model. By default the backend follows from the model's class.

    Args:
        model: A `torch.nn.Module` or a Gluon block.
        optimizer: The framework's own, left to its own rule, or a spec from `nt.optim`. Or a list
            of the framework's own, over different parameters.
        lr_scheduler: None, the framework's own, or one from `nt.schedules`. Or a list with one for
            each optimizer.
        data_loader: Any iterable of batches. Arrays may be nested in any container.
        unpack_batch_dict: Always call `model(**batch)`. Else a dict or a tuple is spread only
            where the model's signature shows that it is not meant as one argument.
        max_epochs, max_iters, max_updates: Exactly one is positive. Periods count in that unit.
        work_dir: Where checkpoints, logs and metrics go. None writes nothing.
        max_num_checkpoints: How many periodic checkpoints to keep. None keeps all.
        checkpoint_period: None saves each epoch, or under another limit every ten minutes. 0
            saves only at the end, on a stop and on a failure.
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
        max_time: Seconds or a `timedelta`. That long after its call, `train` finishes the update,
            saves and returns. The next call continues the run.
        step_fn: `f(model, batch)` returns the loss, or a dict whose "loss" is trained on and
            whose other entries are only logged. It takes the place of `loss_fn`.
        loggers: Loggers from `nt.loggers`, beside the console, metrics.jsonl and TensorBoard.
        checkpoint_frozen: False leaves the weights that have been frozen since the start out of
            checkpoints, and keeps their checksum.
        backend: "torch" trains a Gluon block through PyTorch, on PyTorch's devices. The block is
            converted and verified at the first batch, and stays the model that you see.

    Attributes:
        run_state: All that the run consists of. See `RunState`.
        model, optimizer, data_loader: As they were given. A spec has become a real optimizer.
        lr_scheduler: The schedule, inside an `LRWarmupScheduler`. For a list of optimizers, a list.
        metric_storage: What has been logged.
        cur_iter, cur_epoch, inner_iter: The iteration under way, its epoch, and its number within
            the epoch. All count from zero.
        start_iter: The iteration that `train` started or resumed from.
        epoch_len: The number of batches in a pass, or None for a stream with no length.
        train_by_epoch: Whether the limit is `max_epochs`.

    Example:
        model, inputs = nn.Linear(4, 4), np.random.rand(64, 4)
        loader = nt.data.Loader(nt.data.ArrayDataset(inputs, inputs.argmax(1)), 32, shuffle=True)
        trainer = nt.Trainer(
            model, nt.optim.Adam(1e-3), None, loader, max_epochs=3, loss_fn="cross_entropy"
        )
        trainer.register_hook(nt.EvalHook(1, lambda: nt.evaluate(model, loader, "accuracy")))
        trainer.train()
    """

    model = StateAttribute[Any](lambda state: state.model.native)
    optimizer = StateAttribute[Any](
        lambda state: _as_given(state, [each.native for each in state.optimizers])
    )
    data_loader = StateAttribute[Any](lambda state: state.stream.loader)
    metric_storage = StateAttribute[MetricStorage](
        RunState.current_metrics, fix="Change it in place, with `clear` or `load_state_dict`."
    )
    lr_scheduler = StateAttribute[Any](
        lambda state: _as_given(state, state.schedulers),
        lambda state, new: setattr(state, "schedulers", list(new) if is_list(new) else [new]),
    )
    work_dir = StateAttribute[str | None](lambda state: state.work_dir, _setter("work_dir"))
    start_iter = StateAttribute[int](lambda state: state.start_iter, _setter("start_iter"))
    cur_iter = StateAttribute[int](lambda state: state.progress.cur_iter)
    cur_epoch = StateAttribute[int](lambda state: state.progress.cur_epoch)
    inner_iter = StateAttribute[int](lambda state: state.progress.inner_iter)
    epoch_len = StateAttribute[int | None](lambda state: state.progress.epoch_len)
    train_by_epoch = StateAttribute[bool](lambda state: state.progress.by_epoch)

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        lr_scheduler: Any,
        data_loader: Any,
        unpack_batch_dict: bool = False,
        max_epochs: int = 0,
        max_iters: int = 0,
        work_dir: StrPath | None = "work_dir",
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
        max_updates: int = 0,
        max_time: float | timedelta | None = None,
        step_fn: Callable[[Any, Any], Any] | None = None,
        loggers: Iterable[Logger] = (),
        checkpoint_frozen: bool = True,
        backend: str | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        chosen, ranks = backend_for(model, backend), world()
        seed = None if seed is None else check_int("seed", seed)
        if isinstance(max_time, timedelta):
            max_time = max_time.total_seconds()
        stream = BatchStream(data_loader, shard_loader(data_loader, ranks, must_split=True))
        stream.set_seed(common_seed(seed or 0, data_loader, ranks))
        stream.last_as_long_as(ranks.exchange(stream.length, "building the Trainer"))
        progress = Progress(max_epochs, max_iters, max_updates, stream.length, accumulate)

        net = chosen.model(model)
        if device is not None:
            net.move_to(device := resolve_device(chosen, device))
            if chosen.is_model(loss_fn):  # It may hold class weights.
                chosen.model(loss_fn).move_to(device)
        optimizers = build_optimizers(chosen, net, optimizer)
        precision = precision_for(chosen, net, enable_amp, amp_dtype)
        if check_bool("compile", compile):
            net.compile()
        if net.is_sharded and ranks.world_size == 1:
            raise UsageError("A sharded model needs all of its ranks, so it cannot train alone().")
        strategy: Strategy = SingleProcess()
        if ranks.world_size > 1:
            strategy = (Sharded if net.is_sharded else DataParallel)(ranks, chosen, net, optimizers)
        warmup = (warmup_t, warmup_by_epoch, warmup_mode, warmup_init_lr, warmup_factor)
        self.run_state = state = RunState(
            backend=chosen,
            model=net,
            optimizers=optimizers,
            progress=progress,
            stream=stream,
            strategy=strategy,
            work_dir=None if work_dir is None else os.fspath(work_dir),
            arguments=arguments,
            objective=Objective(chosen, net, precision, loss_fn, unpack_batch_dict, step_fn),
            batch_weight=BatchWeight(chosen, net, loss_fn, batch_weight),
            guard=Guard(on_nonfinite, precision.low_type),
            clip_grad_norm=check_number("clip_grad_norm", clip_grad_norm),
            clip_grad_value=check_number("clip_grad_value", clip_grad_value),
            seeding=Seeding(seed, [chosen, backend_of(data_loader)], ranks.rank),
            frozen=FrozenState(net, checkpoint_frozen),
            checkpoint_frozen=check_bool("checkpoint_frozen", checkpoint_frozen),
            loggers=check_loggers(loggers),
            max_time=math.inf if max_time is None else check_number("max_time", max_time),
            schedulers=build_schedulers(lr_scheduler, optimizers, progress, by_epoch, *warmup),
        )
        fit_to_run(state)
        state.settings = describe_run(state, state.schedulers)

        # No part holds the Trainer itself, so dropping it frees the model at once.
        this = self.__weak = cast(Any, weakref.ref(self))
        # Two underscores, so that no name in a subclass can collide with these.
        self.__step, launch = TrainStep(state), place()
        self.__experiment = Experiment(
            state,
            list(optimizer) if is_list(optimizer) else [optimizer],
            lambda: this().__own_methods(),
        )
        states = named_states(state, self.__experiment, launch)
        self.__manager = CheckpointManager(states, lambda: _path(this().ckpt_dir), strategy)
        self.__saver = Saver(state, self.__manager, lambda name: this().save_checkpoint(name))
        self.__resumer = Resumer(state, self.__manager, self.__experiment, launch)
        self.__run: Run | None = None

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
            hook.trainer = this
            state.hooks.add(hook, is_default=True)

    def __del__(self) -> None:
        """A hook that outlives the Trainer keeps it, as `EMAHook.averaged` needs."""
        if vars(self).get("_Trainer__weak", lambda: None)() is self:  # It is whole, and no copy.
            for hook in self.run_state.hooks.remove_all():
                is_attribute = any(hook is value for value in vars(self).values())
                if vars(hook).get("trainer") is self.__weak and not is_attribute:
                    vars(hook)["trainer"] = self

    def train(
        self, resume_from_checkpoint: StrPath | None = None, auto_resume: bool = True
    ) -> None:
        """Train to the limit.

        SIGTERM, SIGUSR1, SIGHUP and the first Ctrl-C finish the update, save, and raise
        `TrainingInterrupted`, which exits with 128 plus the signal's number. In a notebook, an
        interrupt saves and returns.

        Args:
            resume_from_checkpoint: A checkpoint or a run's folder, to continue under the present
                settings.
            auto_resume: Continue the run in `work_dir` if it is this experiment. Another one is
                set aside if it is finished, and else is an error. False always sets it aside.
        """
        if self.__run is not None:
            raise UsageError("train() is already running on this Trainer.")
        parts = (self.__step, self.__manager, self.__saver, self.__resumer, self.__experiment)
        self.__run = Run(cast(TrainerLike, self), self.run_state, *parts, _explain)
        try:
            self.__run(resume_from_checkpoint, auto_resume)
        finally:
            self.__run = None

    def request_stop(self) -> None:
        """Finish this update, save a checkpoint and return from `train`, on every rank."""
        self.run_state.stop_requested = True
        if self.__run is not None:
            self.__run.signals.set_deadline()

    def train_one_iter(self) -> None:
        """Train on one batch. Override this for a step of your own: the loop does the counting.

        Example:
            def train_one_iter(self):
                inputs, labels = self.next_batch()
                with self.forward_scope():
                    loss = my_loss(self.model(inputs), labels)
                self.backward(loss)
                self.update()
        """
        batch = self.next_batch()

        def closure() -> None:
            with self.forward_scope():
                loss = self.compute_loss(own_entries(batch))
            self.backward(loss)

        closure()
        self.update(closure=closure)

    def next_batch(self) -> Any:
        """Return the next batch, on the model's device."""
        return self.__step.next_batch()

    def forward_scope(self) -> AbstractContextManager[None]:
        """Return the context for a forward pass. It records gradients, and mixes precision."""
        return self.__step.forward_scope()

    def compute_loss(self, batch: Any) -> Any:
        """Return what the model and `loss_fn` give for `batch`. A step calls it in its scope."""
        return self.__step.compute_loss(batch)

    def backward(self, loss: Any) -> None:
        """Add the gradients of `loss`, weighted for accumulation and ranks, and scaled for float16.

        Args:
            loss: A scalar, a vector with one value per sample, a dict of those, or an output with
                a `loss` field. `update` logs it.
        """
        self.__step.backward(loss)

    def update(self, optimizer: Any = None, closure: Callable[[], object] | None = None) -> None:
        """Check, clip, apply and clear the gradients. With `accumulate`, wait for the last batch.

        Args:
            optimizer: One of the Trainer's optimizers, or a list. None is all of them. It takes
                the backward passes since the last update. The next pass drops what they have left
                in other optimizers, so a GAN's critic does not learn from the generator's loss.
            closure: Repeats the forward pass and `backward`, for optimizers such as LBFGS and SAM.
        """
        chosen = known = self.run_state.optimizers
        if optimizer is not None:
            natives = list(optimizer) if is_list(optimizer) else [optimizer]
            chosen = [each for each in known if any(each.native is n for n in natives)]
            if not natives or len(chosen) < len(natives):
                raise UsageError(
                    f"update takes the Trainer's optimizers, not another {type_name(optimizer)}. "
                    "Give the Trainer a list of all of them."
                )
        self.__step.update(chosen, closure)

    def average_gradients(self) -> None:
        """In a step without `update`, average the gradients over the ranks."""
        self.__step.average_gradients()

    def trial_step(self) -> Callable[[], None]:
        """Return a function that runs `train_one_iter` outside `train`, as `find_lr` does.

        It counts nothing and calls no hook. Undoing what it changes is left to the caller.
        """
        self.__step.start(self.__own_methods().keys())
        return lambda: self.__step.run(self.train_one_iter)

    @property
    def has_own_step(self) -> bool:
        """Whether `train_one_iter`, or a piece of it other than `next_batch`, is overridden."""
        return bool(self.__own_methods().keys() - {"next_batch"})

    def __own_methods(self) -> dict[str, Any]:
        methods = {name: getattr(self, name) for name in _STEP}
        return {
            name: method
            for name, method in methods.items()
            if getattr(method, "__func__", None) is not getattr(Trainer, name)
        }

    def save_checkpoint(self, file_name: StrPath) -> None:
        """Save the whole run as `ckpt_dir/file_name`. Inside an update, the save waits for it."""
        self.__saver.save(os.fspath(file_name))

    def save_best_checkpoint(self, file_name: StrPath, *, averaged: bool = True) -> None:
        """Save the present weights as `ckpt_dir/file_name`, also while gradients accumulate.

        `averaged` says that an EMAHook's weights were judged, so that `load_weights` gives those.
        """
        self.__saver.save(os.fspath(file_name), is_best=True, judged_averages=averaged)

    def request_checkpoint(self) -> None:
        """Have a periodic checkpoint saved once every hook has seen this update."""
        self.run_state.checkpoint_requested = True

    def prune_checkpoints(self, max_to_keep: int) -> None:
        """Delete all but the newest `max_to_keep` periodic checkpoints, and no other file."""
        if self.run_state.strategy.rank == 0:
            folder = self.__manager.folder(rescan=self.run_state.phase is Phase.IDLE)
            folder.keep_newest(check_int("max_to_keep", max_to_keep, 1))

    def load_checkpoint(
        self, path: StrPath | None = None, auto_resume: bool = False, *, weight_map: Any = None
    ) -> None:
        """Put a saved run into this Trainer. The file may come from a twin on the other backend.

        Args:
            path: A checkpoint, or a run's folder.
            auto_resume: Without a path, load the newest checkpoint of this experiment, if any.
            weight_map: For names that do not pair by themselves: a `nt.parity.WeightMap` in either
                direction, its file, or a dict.
        """
        self.__resumer.load(path, auto_resume, weight_map)

    def register_hook(self, hook: HookBase) -> None:
        """Add `hook`. One of a default hook's class replaces that default."""
        check_hook(hook)
        hook.trainer = self.__weak
        self.run_state.hooks.add(hook)

    def register_hooks(self, hooks: Iterable[HookBase | None]) -> None:
        """Add several `hooks`. None is passed over, for hooks that depend on a condition."""
        for hook in hooks:
            if hook is not None:
                self.register_hook(hook)

    def log(self, iter: int | None = None, smooth: bool = True, **values: Any) -> None:
        """Record metrics, as in `trainer.log(accuracy=0.9)`.

        Args:
            iter: The step that they belong to. None is the current iteration.
            smooth: Report the mean of the last values, not the latest one.
            values: Numbers, or either framework's scalars.
        """
        self.run_state.metrics.update(self.cur_iter if iter is None else iter, smooth, **values)

    def log_image(
        self,
        tag: str,
        image: Any,
        iter: int | None = None,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Write an image, or a batch as a grid, to TensorBoard and the loggers.

        Args:
            tag: Its name there.
            image: An array of NumPy or of either framework.
            iter: The step. None is the current iteration.
            layout: Such as "CHW" or "NHWC". None recognises it.
            value_range: The values of black and white. None recognises 0..1 and 0..255, and
                stretches any others from their least to their greatest.
        """
        pixels = to_pixels(image, layout, value_range)
        step = self.cur_iter if iter is None else iter
        self.run_state.hooks.first(LoggerHook).add_image(tag, pixels, step)

    @property
    def model_or_module(self) -> Any:
        """The model without wrappers such as DistributedDataParallel."""
        return self.run_state.model.unwrapped

    @cached_property  # Not a plain property: a subclass may keep a `device` of its own.
    def device(self) -> Any:
        """The model's device."""
        return self.run_state.model.device

    @property
    def lr(self) -> float:
        """The first parameter group's rate."""
        return self.run_state.optimizers[0].rates.get_rates()[0]

    @property
    def max_epochs(self) -> int:
        """The limit in epochs, or 0. Raise it to train on."""
        return self.run_state.progress.max_epochs

    @max_epochs.setter
    def max_epochs(self, value: int) -> None:
        self.__set_limit(max_epochs=value)

    @property
    def max_iters(self) -> int:
        """The length of the run in iterations. 0 for epochs of a stream with no length."""
        return self.run_state.progress.total_iters or 0

    @max_iters.setter
    def max_iters(self, value: int) -> None:
        self.__set_limit(max_iters=value)

    @property
    def max_updates(self) -> int:
        """The length of the run in updates. 0 for epochs of a stream with no length."""
        return self.run_state.progress.total_updates or 0

    @max_updates.setter
    def max_updates(self, value: int) -> None:
        self.__set_limit(max_updates=value)

    def __set_limit(self, **limit: int) -> None:
        self.run_state.progress.set_limits(**limit)
        fit_to_run(self.run_state)

    @property
    def ckpt_dir(self) -> str | None:
        """The folder of the checkpoints. A subclass may override it."""
        return None if self.work_dir is None else os.path.join(self.work_dir, "checkpoints")

    @property
    def tb_log_dir(self) -> str | None:
        """The folder of TensorBoard's files. A subclass may override it."""
        return None if self.work_dir is None else os.path.join(self.work_dir, "tb_logs")

    @property
    def hook_info(self) -> list[str]:
        """The hooks' class names, in the order that they run."""
        return [hook.class_name for hook in self.run_state.hooks]


def _explain(state: RunState, error: Exception, batches: list[SeenBatch]) -> None:
    from neutral_train.debug.post_mortem import explain  # Only a failed run needs it.

    explain(state, error, batches)
