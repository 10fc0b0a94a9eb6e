"""Fits a checkpoint's weights and optimizer state to a twin of the model that saved it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neutral_train._checks import listing
from neutral_train._weight_names import BATCH_COUNTER, common_name
from neutral_train.backend.contracts import Backend, Model, Optimizer
from neutral_train.backend.registry import frameworks
from neutral_train.checkpoint._file import Checkpoint
from neutral_train.errors import CheckpointError, UsageError
from neutral_train.weights._loading import conflict_between_tied
from neutral_train.weights._weight_map import WeightMap, Weights, carry, resolved, whole_name

_SLOTS = {
    "SGD": {"momentum_buffer"},
    "Adam": {"step", "exp_avg", "exp_avg_sq"},
    "AdamW": {"step", "exp_avg", "exp_avg_sq"},
    "RMSprop": {"step", "square_avg", "momentum_buffer", "grad_avg"},
}


class HandOver:
    """What cannot be carried over raises, or is among the `notices`."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, model: Model, given: WeightMap
    ) -> None:
        self._checkpoint, self._backend, self._model = checkpoint, backend, model
        self._saved, self._shapes = checkpoint.section("model"), model.state_shapes()
        self.notices: list[str] = []
        self._map = self._completed(resolved(given, self._saved, self._shapes))

    def _completed(self, given: WeightMap) -> WeightMap:
        """Pair by name what the map leaves open."""
        taken = {*map(whole_name, given.values()), *given.filled}
        free = [name for name in self._shapes if name not in taken]
        respelt = {common_name(name): name for name in free} | {name: name for name in free}
        placed = {*map(whole_name, given), *given.ignored}
        for name in (name for name in self._saved if name not in placed):
            if (target := respelt.get(name) or respelt.get(common_name(name))) is not None:
                given.pairs[name] = target
        return given

    def weights(self) -> Weights:
        saved, weight_map = self._saved, self._map
        weights = carry(weight_map, saved, self._shapes)
        weights |= {
            n: np.full(self._shapes[n] or (), v)
            for n, v in weight_map.filled.items()
            if n in self._shapes
        }
        self._check_nothing_is_left(weights)
        if ignored := [name for name in weight_map.ignored if name in saved]:
            self.notices.append(f"The weight map leaves out {listing(ignored)}.")
        if conflict := conflict_between_tied(self._model, weights):
            raise CheckpointError(conflict)
        self._check_norms(weights)
        return weights

    def _check_nothing_is_left(self, weights: Weights) -> None:
        state, placed = self._model.state(), {*map(whole_name, self._map), *self._map.ignored}
        filled = {id(state[name]) for name in weights if name in state}  # Tied ones need one name.
        in_file = [name for name in self._saved if name not in placed]
        in_model = [n for n in self._shapes if n not in weights and id(state.get(n)) not in filled]
        in_file, in_model = (
            [n for n in side if not n.endswith(BATCH_COUNTER)] for side in (in_file, in_model)
        )
        if in_file or set(in_model) - self._model.deferred_names():
            raise CheckpointError(
                f"some names have no partner (the file has {listing(in_file) or 'no more'}; the "
                f"model has {listing(in_model) or 'no more'}), so pair them in weight_map= of "
                "load_checkpoint: nt.parity.transfer makes such a map"
            )
        if in_model:
            self.notices.append(
                f"The file has nothing for {listing(in_model)}, which starts afresh."
            )

    def _check_norms(self, weights: Weights) -> None:
        norms = {n: p for n, p in self._model.parameters().items() if p.is_norm}
        if any(name.endswith("running_var") for name in weights) and self._changes_backend:
            self.notices.append(
                "BatchNorm's running variance goes on by this framework's rule: MXNet's is biased, "
                "and PyTorch's is not. PyTorch's count of batches is not carried over."
            )
        if regrouped := [
            t
            for s, t in self._map.items()
            if t in norms and s in self._saved and weights[t].size != self._saved[s].size
        ]:
            self.notices.append(
                f"{listing(regrouped)} will train differently: Gluon's GroupNorm has a value for "
                "each group, and PyTorch's for each channel."
            )
        for name in self._scales_that_are_ignored():
            if name in weights and (weights[name] != 1).any():
                raise CheckpointError(
                    f"the BatchNorm of {name} has scale=False, and would ignore the file's scale"
                )

    def _scales_that_are_ignored(self) -> list[str]:
        try:
            inspector = self._backend.inspector(self._model)
        except UsageError:
            return []
        paths = {
            p
            for p, layer in inspector.layers().items()
            if inspector.describe(layer).settings.get("ignores_scale")
        }
        names = (name for name in self._shapes if name.rpartition(".")[0] in paths)
        return [
            name for name in names if common_name(name).endswith("weight") and self._changes_backend
        ]

    @property
    def _changes_backend(self) -> bool:
        return bool(self._checkpoint.tree["backend"] != self._backend.name)

    def renamed(self, arrays: Mapping[str, Any]) -> Weights:
        """For any other dict that is keyed like the weights, such as their averages."""
        return carry(self._map, arrays, self._shapes)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        checkpoint, saved = self._checkpoint, self._checkpoint.section("optimizer")
        if not self._changes_backend:
            return {**saved, "parameters": self._renamed_slots(saved["parameters"], optimizer)}
        rates = checkpoint.section("metrics").get("lr", {}).get("window") or [0.0]
        source = frameworks().get(checkpoint.tree["backend"])
        kind, slots = (
            source._in_common_terms(saved, rates[-1])
            if source
            else (saved["kind"], saved["parameters"])
        )
        slots = {
            name: {k: v for k, v in own.items() if v is not None} for name, own in slots.items()
        }
        extra = sorted({key for own in slots.values() for key in own} - _SLOTS.get(kind, set()))
        if kind != optimizer._common_kind or kind not in _SLOTS or extra:
            holds = (
                f"{saved['kind']}{f' with {listing(extra)}' if extra and kind in _SLOTS else ''}"
            )
            raise CheckpointError(
                f"the state of {holds} cannot become that of {optimizer.kind}: what converts is "
                "each nt.optim rule, and the frameworks' own SGD and Adam, to the same rule"
            )
        if (saved["kind"], optimizer.kind) != (kind, kind):
            self.notices.append(
                f"The state of {saved['kind']} was converted for {optimizer.kind}, but MXNet's own "
                "update rule differs from PyTorch's, so the run goes on a little differently."
            )
        if changed := sorted({key for group in saved.get("groups", ()) for key in group}):
            self.notices.append(
                f"The run had changed the optimizer's {listing(changed)}. That is not carried over."
            )
        slots = {
            n: own | ({"step": int(own["step"])} if "step" in own else {})
            for n, own in slots.items()
            if own
        }
        if source is not None and (betas := optimizer._adam_betas()):
            types = source._settings_type, frameworks()[self._backend.name]._settings_type
            slots = {name: _for_rounded_betas(own, betas, *types) for name, own in slots.items()}
        step = checkpoint.tree["progress"]["num_updates_completed"]
        state = optimizer._from_common_terms(self._renamed_slots(slots, optimizer), rates[-1], step)
        return {**state, "kind": optimizer.kind, "outside": saved.get("outside", {})}

    def _renamed_slots(self, slots: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
        state, held = self._model.state(), optimizer.state_names()
        first_names = {id(state[name]): name for name in held if name in state}
        renamed = {name: own for name, own in slots.items() if name not in self._saved}
        for key in dict.fromkeys(key for own in slots.values() for key in own):
            values = {name: own[key] for name, own in slots.items() if key in own}
            arrays = {n: v for n, v in values.items() if isinstance(v, np.ndarray) and v.ndim}
            others = {
                whole_name(t): values[n]
                for s, t in self._map.items()
                if (n := whole_name(s)) in values and n not in arrays
            }
            for name, value in {**others, **self.renamed(arrays)}.items():
                renamed.setdefault(first_names.get(id(state.get(name)), name), {})[key] = value
        self._note_who_trains(renamed)
        return renamed

    def _note_who_trains(self, slots: dict[str, Any]) -> None:
        parameters = self._model.parameters()
        if frozen := [
            name for name, p in parameters.items() if name in slots and not p.is_trainable
        ]:
            self.notices.append(f"{listing(frozen)} was trained in that run, and is frozen here.")
        fresh = [name for name, p in parameters.items() if p.is_trainable and name not in slots]
        if slots and fresh:
            self.notices.append(
                f"{listing(fresh)} has no optimizer state in the file, and trains here. Was it "
                "frozen, unused or tied in that run?"
            )


def _for_rounded_betas(
    slots: dict[str, Any], betas: Sequence[float], before: str, after: str
) -> dict[str, Any]:
    """In float32, 1 - 0.999 is off by 1e-5, and so is the size of Adam's second moment."""
    scaled = dict(slots)
    for key, beta in zip(("exp_avg", "exp_avg_sq"), betas, strict=True):
        old, new = (
            1 - float(np.array(float(beta), kind)) ** slots["step"] for kind in (before, after)
        )
        scaled[key] = slots[key] * (new / old if old else 1)
    return scaled
