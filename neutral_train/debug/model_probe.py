"""Inspects and runs a model without changing it, or any random generator."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend import random_state
from neutral_train.backend.contracts import Description, Precision
from neutral_train.backend.registry import backend_of_array, backend_of_model, imported_backends
from neutral_train.backend.values import to_numpy
from neutral_train.engine.objective import LossFunction, Objective, StepFunction
from neutral_train.engine.placement import Placement
from neutral_train.utils.nested import children, leaves, map_leaves, rebuild

Result = TypeVar("Result")


def tree_to_numpy(tree: Any) -> Any:
    """Copy every framework's arrays in `tree` to NumPy."""
    if (pairs := children(tree)) is None:
        return np.array(to_numpy(tree)) if backend_of_array(tree) else tree
    copied = [(key, tree_to_numpy(child)) for key, child in pairs]
    try:
        return rebuild(tree, copied)
    except Exception:  # A class such as PackedSequence holds only its own framework's arrays.
        return tuple(child for _, child in copied) if isinstance(tree, tuple) else dict(copied)


def numpy_leaves(tree: Any) -> list[NDArray[Any]]:
    """Return the numeric arrays in `tree`, in NumPy."""
    found = (leaf for leaf in map(tree_to_numpy, leaves(tree)) if isinstance(leaf, np.ndarray))
    return [array for array in found if array.dtype.kind in "biuf"]


def ancestors(path: str) -> list[str]:
    """Return the paths of the layers that hold this one, the nearest first."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


class ModelProbe:
    """A model's layers and weights on any backend. A layer is named by its path."""

    def __init__(self, model: Any) -> None:
        self.backend = backend_of_model(model)
        self.arrays = self.backend.arrays
        self._as_given = self.backend.model(model)
        self.model = self.backend.model(self._as_given.unwrapped)
        self.inspector = self.backend.inspector(self._as_given)
        self.graph_layers = self.inspector.graph_layers()
        self.layers = self.inspector.layers() | self.graph_layers
        self._graph_owners = {
            name: path
            for path, layer in reversed(self.graph_layers.items())
            for name in layer.weights.values()
        }
        self.float_type: str | None = None  # What the copies are cast to by default.

    def run_on_copies(
        self, work: Callable[[], Result], float_type: str | None = None, also: Any = None
    ) -> Result:
        """Run `work` on copies of the model's state, and of `also`'s if that is a model too."""

        def on_copies() -> Result:
            with ExitStack() as scopes:
                for probe in (self, *([ModelProbe(also)] if self.backend.is_model(also) else ())):
                    scopes.enter_context(probe.inspector.scratch(float_type or self.float_type))
                self.seed(0)
                return work()

        with random_state.preserved(imported_backends()):
            return self.arrays.with_own_rng(on_copies)

    def seed(self, seed: int) -> None:
        random_state.seed_python_and_numpy(seed)
        self.arrays.seed_host(seed)

    def place(self, batch: Any) -> Any:
        return Placement.for_model(self.arrays, self.model)(batch)

    def objective(
        self,
        loss_fn: LossFunction,
        unpack: bool = False,
        precision: Precision | None = None,
        step_fn: StepFunction = None,
    ) -> Objective:
        precision = precision or self.backend.precision(self.model, None)
        step = partial(self._call_step, step_fn) if callable(step_fn) else step_fn
        return Objective(self.backend, self.model, precision, loss_fn, unpack, step)

    def _call_step(self, step_fn: Callable[[Any, Any], Any], _: Any, batch: Any) -> Any:
        """The function gets what it does in training, since it may reach for `model.module`."""
        with self._as_given.without_wrappers():
            return step_fn(self._as_given.native, batch)

    def weights(self) -> dict[str, NDArray[Any]]:
        return {
            n: tree_to_numpy(a) for n, a in self.model.state().items() if self.arrays.is_array(a)
        }

    def load(self, weights: Mapping[str, NDArray[Any]]) -> None:
        with self.arrays.no_gradients():
            self.model.load_state(weights)

    def tap_gradients(self, tree: Any, on_tap: Callable[[Any], object]) -> Any:
        """Tap each float array in `tree` for its gradient, and give `on_tap` the handle."""

        def tap(leaf: Any) -> Any:
            if self.arrays.is_array(leaf) and self.arrays.is_float(leaf):
                leaf, handle = self.inspector.tap(leaf)
                on_tap(handle)
            return leaf

        return map_leaves(tap, tree)

    def describe(self, path: str) -> Description:
        if path in self.graph_layers:
            return self.graph_layers[path].describe()
        return self.inspector.describe(self.layers[path])

    def type_of(self, path: str) -> str:
        if path in self.graph_layers:
            return self.graph_layers[path].type
        return type(self.layers[path]).__name__

    def name(self, path: str) -> str:
        kind = self.type_of(path)
        return f"the layer {path!r} ({kind})" if path else f"the model ({kind})"

    def owner(self, parameter: str) -> str:
        """Return the path of the layer that holds a parameter."""
        if parameter in self._graph_owners:
            return self._graph_owners[parameter]
        return next(path for path in ancestors(parameter) if path in self.layers)
