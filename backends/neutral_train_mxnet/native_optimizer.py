"""A `gluon.Trainer`, left to its own update rule."""

from collections.abc import Mapping
from typing import Any

from mxnet import gluon

from neutral_train.backend.contracts import Model
from neutral_train.backend.helpers import name_extra_parameters
from neutral_train.errors import UsageError
from neutral_train_mxnet.arrays import as_ndarrays, from_numpy
from neutral_train_mxnet.blocks import distinct_parameters
from neutral_train_mxnet.optimizer import MXNetOptimizer
from neutral_train_mxnet.rates import MXNetRates
from neutral_train_mxnet_entry.optimizer_state import PORTABLE_KINDS, from_portable

# State that some optimizers keep on themselves rather than for each parameter.
_SHARED_STATE = ("num_update", "m_schedule")


def _refuse_distributed_store(trainer: gluon.Trainer) -> None:
    store = trainer._kvstore_params["kvstore"]
    kind = str(getattr(store, "type", store)).lower()
    if any(sign in kind for sign in ("dist", "horovod", "byteps")):
        raise UsageError(
            f"This gluon.Trainer uses the kvstore {kind!r}, but neutral_train averages gradients "
            "itself. Leave kvstore out, and start one process for each device: "
            "`torchrun --nproc-per-node N script.py` or `mpiexec -n N python script.py`."
        )


class NativeOptimizer(MXNetOptimizer):
    def __init__(self, trainer: gluon.Trainer, model: Model) -> None:
        self.rates = MXNetRates(trainer)
        _refuse_distributed_store(trainer)
        self.native = trainer
        self.kind = f"mxnet.{type(trainer.optimizer).__name__}"
        names = {p: name for name, p in distinct_parameters(model.native).items()}
        outside = [parameter for parameter in trainer._params if parameter not in names]
        if len(outside) == len(trainer._params):
            raise UsageError(
                "None of the gluon.Trainer's parameters belongs to the model. Build it from "
                "net.collect_params(), after any copy or replacement of the net."
            )
        self.outside = name_extra_parameters(outside)
        names.update({parameter: name for name, parameter in self.outside.items()})
        # Gluon files state by position, which depends on names that differ from run to run.
        self.positions = {names[p]: position for position, p in enumerate(trainer._params)}
        super().__init__({name: p for p, name in names.items() if name in self.positions})
        self._device = model.device
        trainer._contexts = trainer._check_contexts()  # The Trainer may have moved the model.

    def step(self) -> None:
        trainer = self.native
        # A layer that forward has never called has no arrays, and `step` would ask for them.
        uninitialised = {p: p._grad_req for p in trainer._params if p._data is None}
        if uninitialised and not trainer._kv_initialized:
            trainer._kv_initialized, trainer._params_to_init = True, []  # One device: no store.
        for parameter in uninitialised:
            parameter._grad_req = "null"
        try:
            trainer.step(1, ignore_stale_grad=True)  # The loss is a mean already.
        finally:
            for parameter, request in uninitialised.items():
                parameter._grad_req = request

    def update_counts(self) -> dict[int, int]:
        optimizer = self.native.optimizer
        optimizer._set_current_context(self._device.device_id)
        counts: dict[int, int] = optimizer._index_update_count
        return counts

    def state(self) -> dict[str, Any]:
        optimizer, counts = self.native.optimizer, self.update_counts()
        if self.native._update_on_kvstore:
            raise UsageError(
                "This gluon.Trainer keeps its state in a kvstore, where it cannot be saved. "
                "Build it with update_on_kvstore=False."
            )
        states = self.native._updaters[0].states
        return {
            "parameters": {
                name: {
                    "state": states[position],
                    "step": counts.get(position, 0),
                    "lr_mult": self.named[name].lr_mult,  # To take it out of the momentum.
                }
                for name, position in self.positions.items()
                if position in states
            },
            "shared": {
                key: vars(optimizer)[key] for key in _SHARED_STATE if key in vars(optimizer)
            },
            "outside": {name: p.data() for name, p in self.outside.items() if p._data is not None},
        }

    @property
    def portable_kind(self) -> str:
        return PORTABLE_KINDS.get(self.kind, self.kind)

    def from_portable_state(self, slots: dict[str, Any], rate: float, step: int) -> dict[str, Any]:
        own = {
            name: from_portable(self.kind, each, rate * self.named[name].lr_mult, step)
            for name, each in slots.items()
        }
        return {"parameters": own, "shared": {"num_update": step}}

    def load_state(self, state: Mapping[str, Any]) -> None:
        updater, counts = self.native._updaters[0], self.update_counts()
        for held in (updater.states, updater.states_synced, counts):
            held.clear()
        for name, slots in state["parameters"].items():
            position = self.positions[name]
            if slots["state"] is not None:  # Else it is made anew, perhaps for a new momentum.
                updater.states[position] = as_ndarrays(slots["state"], self._device)
                updater.states_synced[position] = True
            counts[position] = slots["step"]
        vars(self.native.optimizer).update(state["shared"])
        for name, values in state["outside"].items():
            self.outside[name].set_data(from_numpy(values, self._device))
