"""Takes the record of a Trainer's experiment.

Each part has a description under its backend's name, and under "any" what a twin on another backend
must share. Only what two records both hold is ever compared.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from neutral_train.backend.registry import backend_of
from neutral_train.checkpoint.experiment.changes import ANY, BATCH, Record
from neutral_train.checkpoint.experiment.code import digest_of
from neutral_train.checkpoint.experiment.schedule import describe_schedule
from neutral_train.checkpoint.experiment.settings import Describer
from neutral_train.checkpoint.layout import numbered
from neutral_train.data.collate import stack_samples
from neutral_train.data.description import (
    class_names,
    describe_data,
    describe_samplers,
    loader_parts,
    name_samplers,
    seeds_of,
    wrapped_loaders,
)
from neutral_train.data.loader import Loader, explicit_seed
from neutral_train.data.sharding import may_be_unsharded
from neutral_train.engine.state import RunState
from neutral_train.errors import UsageError
from neutral_train.optim import OptimizerSpec
from neutral_train.utils import seeds
from neutral_train.utils.differences import Difference, differences

_LARGEST_TYPED_SEED = 10**9  # A larger one has been drawn, or is the time.

# What training itself has changed in and around a model that is still alive, by the model's id.
_changed_by_training: dict[int, list[Difference]] = {}


@dataclass
class Experiment:
    state: RunState
    optimizers: list[Any]  # As they were given.
    own_methods: Callable[[], Mapping[str, Any]]  # Those of the step that the user has overridden.

    def __post_init__(self) -> None:
        self._seeds: Record = {"the Trainer's": str(self.state.seeding.seed), **seeds.chosen}
        seed = self.state.backend.arrays.initial_seed()
        if not seeds.was_set and seed is not None and seed < _LARGEST_TYPED_SEED:
            self._seeds["the framework's"] = seed
        if typed := [n for n in seeds_of(self.state.stream.loader) if n < _LARGEST_TYPED_SEED]:
            self._seeds["the sampler's"] = typed[0]

    @cached_property
    def _first(self) -> Record:
        """Taken once, before anything is loaded or trained."""
        record = self._settings()
        for path, before, now in _changed_by_training.get(id(self.state.model.native), ()):
            with suppress(LookupError, TypeError):  # So a second Trainer finds it as the first did.
                _replace(record, path, now, before)
        return record | self._data() | {"config": self.state.declared_settings}

    def record(self) -> Record:
        progress = self.state.progress
        limit = [progress.max_epochs, progress.total_iters or 0, progress.total_updates or 0]
        units = {
            numbered("schedule's unit", n): "epochs" if each.by_epoch else "updates"
            for n, each in enumerate(self.state.schedulers)
        }
        return self._first | {"limit": limit} | units

    @contextmanager
    def watching_for_changes(self) -> Iterator[None]:
        """Note what the run changes: a lazy layer, a hook's freezing, a scheduler's count."""
        try:
            yield
        finally:
            if "_first" in vars(self):
                model = self.state.model.native
                if id(model) not in _changed_by_training:
                    weakref.finalize(model, _changed_by_training.pop, id(model), None)
                last = self._settings()
                moved = {
                    numbered("learning rate", n): self._rates(each.rates.get_rates())
                    for n, each in enumerate(self.state.optimizers)
                }
                changes = differences(self._first, last) + differences(self._first, moved)
                _changed_by_training[id(model)] = changes

    def _rates(self, rates: list[float]) -> Record:
        groups = {f"group {n}": rate for n, rate in enumerate(rates) if n}
        return {ANY: rates[0], self.state.backend.name: groups}

    def _settings(self) -> Record:
        state, describer = self.state, Describer([self.state.model.native, self.state])
        name = state.backend.name
        record: Record = {"model": self._model(describer), "seed": self._seeds}
        loss = state.objective.loss_fn
        if (step_fn := state.objective.step_fn) is not None:
            record["loss"] = {name: describer.call(step_fn)}
        elif loss is None or isinstance(loss, str):
            record["loss"] = {name: {"type": str(loss)}} | ({ANY: loss} if loss else {})
        else:
            record["loss"] = {name: describer.call(loss)}
        if (weigh := state.batch_weight.given) is not None:
            record["batch_weight"] = {name: describer.call(weigh)}
        if (parts := loader_parts(state.stream.loader)) is not None:
            record["collate function"] = {name: describer.call(parts.collate or stack_samples)}
        own = {key: describer.call(method) for key, method in self.own_methods().items()}
        record["step"] = {name: own | {"type": "your own" if own else "the Trainer's"}}
        record["number of optimizers"] = len(state.optimizers)
        for n in range(len(state.optimizers)):
            record |= {numbered(key, n): part for key, part in self._optimizer(n).items()}
        return copy.deepcopy(record)

    def _optimizer(self, number: int) -> Record:
        state, given, record = self.state, self.optimizers[number], dict[str, Any]()
        name, scheduler = state.backend.name, state.schedulers[number]
        native = state.backend.optimizer_settings(state.optimizers[number].native)
        record["optimizer"] = {
            name: Describer().whole(native),
            "clip_grad_norm": state.clip_grad_norm,
            "clip_grad_value": state.clip_grad_value,
        }
        if isinstance(given, OptimizerSpec):
            groups = digest_of([(k, sorted(v.items())) for k, v in given.groups.items()])
            record["optimizer"][ANY] = Describer().whole(given, ["lr"]) | {"groups": groups}
        record["learning rate"] = self._rates(scheduler._clock.base_rates)
        schedule = scheduler._wrapped_schedule()
        is_neutral = backend_of(getattr(schedule, "after_scheduler", schedule)) is None
        keys = (name, ANY) if is_neutral and schedule is not None else (name,)
        record["schedule"] = dict.fromkeys(keys, describe_schedule(schedule))
        warmup = ("warmup_t", "warmup_by_epoch", "warmup_mode", "warmup_init_lr", "warmup_factor")
        used = warmup if getattr(scheduler, "warmup_t", 0) else warmup[:1]
        record["warmup"] = {key: getattr(scheduler, key, 0) for key in used}
        return record

    def _model(self, describer: Describer) -> Record:
        backend, model = self.state.backend, self.state.model
        try:
            inspector = backend.inspector(backend.model(model.unwrapped))
            layers = inspector.layers()
        except UsageError:
            layers = {}
        frozen = [name for name, each in model.parameters().items() if not each.is_trainable]
        own = describer.layers(layers) | {
            "type": model.float_type,
            "frozen weights": digest_of(frozen),
        }
        modes = {
            key: on for key, on in model.training_flags().items() if key.startswith("evaluating")
        }
        if modes:
            own["layers in evaluation mode"] = digest_of([key for key in modes if modes[key]])
        shared = {}
        for path, layer in layers.items():
            kind, settings = inspector.describe(layer)
            if kind in ("activation", "dropout"):
                shared[f"layer {path}"] = {
                    n: settings[n] for n in {"function", "rate"} & {*settings}
                }
        return {backend.name: own, ANY: shared}

    def _data(self) -> Record:
        state, stream = self.state, self.state.stream
        parts, num_ranks = loader_parts(stream.loader), state.strategy.world_size
        size = parts.batch_size if parts else None
        each = (size or 1) * state.progress.accumulate
        record: Record = {BATCH[size is None]: [each, each * num_ranks]}
        name = state.backend.name
        if parts is None or parts.shuffle is None:
            inner = {} if parts else wrapped_loaders(stream.loader)
            found = {path: describe_data(each) for path, each in inner.items()}
            record["loader"] = {
                f"{name} {num_ranks}": found | {"subset": describe_samplers(stream.loader)}
            }
        if parts is None:
            return record
        if isinstance(stream.loader, Loader):
            record["sampler"] = {f"{name} {num_ranks}": name_samplers(parts)}
        data = describe_data(parts)
        # A dataset may be one rank's share, and the frameworks' own transforms differ a little.
        is_whole = num_ranks == 1 or not may_be_unsharded(stream.source)
        owner = name if backend_of(stream.loader) else ANY
        keys = dict.fromkeys((name, owner) if is_whole else (f"{owner} {num_ranks}",), data)
        record["data"] = keys | ({"length": data["length"]} if is_whole else {})
        if (names := class_names(parts.dataset)) is not None:
            record["class names"] = names
        if parts.shuffle is not None and size:
            record["shuffling"] = parts.shuffle
        if isinstance(stream.loader, Loader) and (seed := explicit_seed(stream.loader)) is not None:
            record["Loader's seed"] = seed
        return record


def _replace(record: Any, path: tuple[str, ...], old: Any, new: Any) -> None:
    for key in path:
        holder, place = record, int(key) if isinstance(record, list) else key
        record = holder[place]
    if not differences(old, record):
        holder[place] = new
