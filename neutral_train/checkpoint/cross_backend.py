"""Fits a checkpoint's weights to a twin of the model that saved it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Backend, Model
from neutral_train.backend.weight_names import BATCH_COUNTER, common_name
from neutral_train.errors import CheckpointError, UsageError
from neutral_train.utils.checks import listing
from neutral_train.weights.incompatibilities import loses_scale
from neutral_train.weights.left_out import Fingerprints
from neutral_train.weights.loading import tied_weight_conflict
from neutral_train.weights.map_application import (
    apply_weight_map,
    resolve_weight_map,
    unsliced_name,
)
from neutral_train.weights.sources import Weights
from neutral_train.weights.weight_map import WeightMap


class CrossBackendWeights:
    """What cannot be carried over raises, or is among the `notices`."""

    def __init__(
        self, states: Mapping[str, Any], backend: Backend, model: Model, given: WeightMap
    ) -> None:
        self.backend, self.model = backend, model
        self.changes_backend: bool = states["backend"] != backend.name
        self.saved, self._shapes = states["model"], model.state_shapes()
        self.notices: list[str] = []
        self.map = self._completed(resolve_weight_map(given, self.saved, self._shapes))

    def _completed(self, given: WeightMap) -> WeightMap:
        """Pair by name what the map leaves open."""
        taken = {*map(unsliced_name, given.values()), *given.filled}
        free = [name for name in self._shapes if name not in taken]
        respelt = {common_name(name): name for name in free} | {name: name for name in free}
        placed = {*map(unsliced_name, given), *given.ignored}
        for name in (name for name in self.saved if name not in placed):
            if (target := respelt.get(name) or respelt.get(common_name(name))) is not None:
                given.pairs[name] = target
        return given

    def weights(self) -> Weights:
        saved, weight_map = self.saved, self.map
        weights = apply_weight_map(weight_map, saved, self._shapes)
        weights |= {
            n: np.full(self._shapes[n] or (), v)
            for n, v in weight_map.filled.items()
            if n in self._shapes
        }
        self._check_nothing_is_left(weights)
        if ignored := [name for name in weight_map.ignored if name in saved]:
            self.notices.append(f"The weight map leaves out {listing(ignored)}.")
        if conflict := tied_weight_conflict(self.model, weights):
            raise CheckpointError(conflict)
        self._check_norms(weights)
        return weights

    def _check_nothing_is_left(self, weights: Weights) -> None:
        state, placed = self.model.state(), {*map(unsliced_name, self.map), *self.map.ignored}
        filled = {id(state[name]) for name in weights if name in state}  # Tied ones need one name.
        in_file = [name for name in self.saved if name not in placed]
        in_model = [n for n in self._shapes if n not in weights and id(state.get(n)) not in filled]
        in_file, in_model = (
            [n for n in side if not n.endswith(BATCH_COUNTER)] for side in (in_file, in_model)
        )
        if in_file or set(in_model) - self.model.deferred_names():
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
        norms = {n: p for n, p in self.model.parameters().items() if p.is_norm}
        if any(name.endswith("running_var") for name in weights) and self.changes_backend:
            self.notices.append(
                "BatchNorm's running variance goes on by this framework's rule: MXNet's is biased, "
                "and PyTorch's is not. PyTorch's count of batches is not carried over."
            )
        if regrouped := [
            t
            for s, t in self.map.items()
            if t in norms and s in self.saved and weights[t].size != self.saved[s].size
        ]:
            self.notices.append(
                f"{listing(regrouped)} will train differently: Gluon's GroupNorm has a value for "
                "each group, and PyTorch's for each channel."
            )
        if self.changes_backend:
            self._check_scales(weights)

    def _check_scales(self, weights: Weights) -> None:
        try:
            inspector = self.backend.inspector(self.model)
        except UsageError:
            return
        layers = inspector.layers()
        for name, values in weights.items():
            layer = layers.get(name.rpartition(".")[0])
            is_weight = layer is not None and common_name(name).endswith("weight")
            if is_weight and loses_scale(inspector.describe(layer), values):
                raise CheckpointError(
                    f"the BatchNorm of {name} has scale=False, and would ignore the file's scale"
                )

    def renamed(self, arrays: Mapping[str, Any]) -> Weights:
        """For any other dict that is keyed like the weights, such as their averages."""
        return apply_weight_map(self.map, arrays, self._shapes)

    def renamed_fingerprints(self, left_out: Fingerprints) -> Fingerprints:
        pairs = {s: t for s, t in self.map.items() if unsliced_name(s) in left_out}
        if cut := [s for s, t in pairs.items() if s not in left_out or t not in self._shapes]:
            raise CheckpointError(
                f"the weight map cuts or joins {listing(cut)}, which the file leaves out, so it "
                "cannot be verified: save that run once more with checkpoint_frozen=True"
            )
        return {target: left_out[source] for source, target in pairs.items()}

    def renamed_flags(self, flags: Mapping[str, bool]) -> dict[str, bool]:
        """Each key ends in the name of a weight or of a layer."""
        names = {
            unsliced_name(source): unsliced_name(target) for source, target in self.map.items()
        }
        names |= {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in names.items()}
        parts = [(*key.rpartition(" ")[::2], is_on) for key, is_on in flags.items()]
        return {f"{kind} {names.get(name, name)}": is_on for kind, name, is_on in parts}
