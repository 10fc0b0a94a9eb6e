"""Turns the named states of one model's run into those of its twin, on either backend."""

from collections.abc import Sequence
from typing import Any

from neutral_train.backend.contracts import Backend, Model, Optimizer
from neutral_train.backend.values import to_numpy, widen_bfloat16
from neutral_train.checkpoint.cross_backend import CrossBackendWeights
from neutral_train.checkpoint.cross_backend_optimizer import optimizer_state
from neutral_train.checkpoint.layout import States, numbered
from neutral_train.weights.sources import holds_averages
from neutral_train.weights.weight_map import as_weight_map


def adapt(
    states: States, backend: Backend, model: Model, optimizers: Sequence[Optimizer], weight_map: Any
) -> tuple[States, list[str]]:
    """Return the twin's states, and what the user should know. What cannot be carried raises."""
    converted = [name for name in states if name.startswith(("model", "optimizer"))]
    states = states | widen_bfloat16({name: states[name] for name in converted})
    weights = CrossBackendWeights(states, backend, model, as_weight_map(weight_map))
    adapted = states | {
        "model": weights.weights(),
        "frozen": states["frozen"] and weights.renamed_fingerprints(states["frozen"]),
        **{
            name: optimizer_state(states, weights, optimizer, number)
            for number, optimizer in enumerate(optimizers)
            if (name := numbered("optimizer", number)) in states
        },
        "training_flags": weights.renamed_flags(states["training_flags"]),
        "hooks": {key: _hook_state(state, weights) for key, state in states["hooks"].items()},
    }
    if weights.changes_backend:  # The file holds no state of this framework's generators.
        adapted["random"] = states["random"] | {"must_seed": True}
    return adapted, weights.notices


def _hook_state(state: Any, weights: CrossBackendWeights) -> Any:
    if not holds_averages(state, weights.saved):
        return state
    model, arrays = weights.model, weights.backend.arrays
    wide_type = "float64" if model.float_type == "float64" else "float32"
    saved = {name: to_numpy(values) for name, values in state["averages"].items()}
    averages = {
        name: arrays.from_numpy(values.astype(wide_type), model.device)
        for name, values in weights.renamed(saved).items()
    }
    return state | {"averages": averages}
