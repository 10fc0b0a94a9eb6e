"""The optimizer that an `nt.optim` spec becomes on Gluon."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from neutral_train.backend.contracts import Array, Model, Reading
from neutral_train.backend.helpers import ListedRates, parameter_groups
from neutral_train.errors import UsageError
from neutral_train.optim import OptimizerSpec
from neutral_train_mxnet.arrays import as_ndarrays, dense
from neutral_train_mxnet.backup import Backup
from neutral_train_mxnet.multi_tensor import flush_subnormal
from neutral_train_mxnet.numpy_mode import classic
from neutral_train_mxnet.optimizer import MXNetOptimizer
from neutral_train_mxnet.update_rules import Update, rule_for


class SpecTrainer:
    """What `trainer.optimizer` is: the part of `gluon.Trainer` that hooks and own steps use."""

    def __init__(self, optimizer: "SpecOptimizer") -> None:
        self._optimizer = optimizer

    @property
    def learning_rate(self) -> float:
        return self._optimizer.rates.get_rates()[0]

    def set_learning_rate(self, lr: float) -> None:
        """Set the first group's rate."""
        rates = self._optimizer.rates
        rates.set_rates([lr, *rates.get_rates()[1:]])

    def step(self, batch_size: int, ignore_stale_grad: bool = True) -> None:
        """Divide the gradients by `batch_size`, and update the parameters that have one."""
        self._optimizer.collect_gradients()
        self._optimizer.settle_gradients(1 / batch_size)
        self._optimizer.apply_rule()
        self._optimizer.zero_gradients()


class SpecOptimizer(MXNetOptimizer):
    def __init__(self, spec: OptimizerSpec, model: Model) -> None:
        parameters = model.parameters()
        super().__init__({name: parameter.native for name, parameter in parameters.items()})
        if not self.named:
            raise UsageError(
                "The model has no parameters. Blocks kept in a plain list are not registered: "
                "use nn.HybridSequential or register_child."
            )
        self.kind, self._rule = rule_for(spec)
        self.native = SpecTrainer(self)
        self.groups = parameter_groups(spec, parameters)
        self.group_of = {name: n for n, group in enumerate(self.groups) for name in group.names}
        self.rates = ListedRates(self.native, [group.lr for group in self.groups])
        self.spec = spec
        self._model = model
        self._slots: dict[str, dict[str, Any]] = {}
        self._backup: Backup | None = None
        self._backup_key: list[int] = []

    def step(self) -> None:
        self.native.step(1, ignore_stale_grad=True)  # A hook may have wrapped it.

    def may_step_unread(self) -> bool:
        return True

    def step_unread(
        self,
        scalars: Sequence[Array],
        checked: Sequence[Array],
        statistics: Any,
        max_norm: float,
        max_value: float,
    ) -> Callable[[], Reading] | None:
        named, watched = self._with_gradient, statistics.watched()
        if max_norm or not named or not self._slots.keys() >= named.keys():
            return None  # The norm is needed now, or this is a parameter's first update.
        slots = [self._slots[name] for name in named]
        kept = [p._data[0] for p in named.values()] + list(statistics.saved.values())
        kept += [slot for own in slots for key, slot in own.items() if key != "step"]
        measured = [*self._gradients(), *watched.values()]
        if (key := [*map(id, kept), *map(id, measured), len(scalars)]) != self._backup_key:
            is_suited = Backup.suits(kept, [*measured, *scalars])
            self._backup = Backup(kept, measured, len(scalars)) if is_suited else None
            self._backup_key = key
        if (backup := self._backup) is None:
            return None
        backup.take(scalars)
        if max_value:
            self.clip_by_value(max_value)
        self.step()
        is_checked = [any(loss is each for each in checked) for loss in scalars]

        def wait() -> Reading:
            numbers = backup.report()
            squares, values = numbers[: len(measured)], numbers[len(measured) :]
            if not math.isfinite(sum(squares) + sum(itertools.compress(values, is_checked))):
                backup.put_back()
                statistics.restore()
                for own in (own for own in slots if "step" in own):
                    own["step"] -= 1
            norm = math.sqrt(sum(squares[: len(named)]))
            return Reading.from_norms(values, norm, squares, named, watched)

        return wait

    def apply_rule(self) -> None:
        rates, group_of = self.rates.get_rates(), self.group_of
        updates = [
            Update(
                weight=classic(parameter._data[0]),
                gradient=dense(classic(parameter._grad[0])),
                slots=self._slots.setdefault(name, {}),
                lr=flush_subnormal(rates[group_of[name]] * parameter.lr_mult),
                weight_decay=self.groups[group_of[name]].weight_decay * parameter.wd_mult,
                kind=(tuple(parameter.shape or parameter._data[0].shape), parameter.dtype),
            )
            for name, parameter in self._with_gradient.items()
        ]
        self._rule(self.spec, updates)

    def adam_betas(self) -> Sequence[float] | None:
        return getattr(self.spec, "betas", None)

    def state(self) -> dict[str, Any]:
        return {"parameters": {name: slots for name, slots in self._slots.items() if slots}}

    def load_state(self, state: Mapping[str, Any]) -> None:
        device = self._model.device
        self._slots = {
            name: as_ndarrays(dict(slots), device, self.named[name].dtype)
            for name, slots in state["parameters"].items()
        }
