"""A live model under comparison: on copies, in float64 if it can, and without dropout."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar

import numpy as np

from neutral_train.backend.patching import attribute
from neutral_train.backend.registry import frameworks
from neutral_train.debug.model_probe import ModelProbe, numpy_leaves, tree_to_numpy
from neutral_train.engine.model_call import ModelCall
from neutral_train.errors import UsageError
from neutral_train.parity.layers import WeightedLayer, weighted_layers
from neutral_train.parity.measure import worst_error
from neutral_train.parity.reference import ForwardPass, LayerCall, Reference, Values, Weights
from neutral_train.utils.checks import type_name
from neutral_train.utils.nested import leaves, map_leaves

Result = TypeVar("Result")

_NUM_SEEDS = 32  # A layer that is skipped at random is often kept several times running.


class LayerHook(Protocol):
    """Sees each layer's input and output, and may return other values to go on with."""

    def before(self, call: LayerCall) -> Values | None: ...

    def after(self, call: LayerCall) -> Values | None: ...


def checked_example(example: Any) -> Any:
    example = tree_to_numpy(example)
    if not numpy_leaves(example):
        raise UsageError(
            f"example must be the model's input as NumPy arrays, not {type_name(example)}. Give "
            "several inputs in a tuple."
        )
    return example


def has_fractions(leaf: Any) -> bool:
    """Whole numbers are likely to be indices, even in a float array."""
    is_float = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
    return is_float and bool((leaf != leaf.round()).any())


class ModelRunner:
    """Runs a model on the example, and traces its layers' activations."""

    layers: list[WeightedLayer]
    float_type: str

    def __init__(
        self, model: Any, example: Any, modes: tuple[str, ...], loss_fn: Any = None
    ) -> None:
        self.probe = ModelProbe(model)
        self.example, self.modes, self.loss_fn = example, modes, loss_fn
        self.title = f"{frameworks()[self.probe.backend.name].title} {self.probe.type_of('')}"
        self.native_float_type = self.probe.model.float_type
        self._unpacks_example = isinstance(example, (tuple, list))
        self._call = ModelCall(self.probe.model)
        self.scale = 1.0
        self._key_orders: list[list[Any]] = []
        self._dropout: list[float] = []
        self.failure: Exception | None = None  # Of a plain pass, in every float type.

    @classmethod
    def for_twin(cls, reference: Reference, model: Any, loss_fn: Any = None) -> "ModelRunner":
        modes = tuple(each.mode for each in reference.random_passes)
        runner = cls(model, reference.example, modes, loss_fn)
        runner._key_orders = [keys for each in reference.passes for keys in each.keys]
        return runner

    def run_prepared(self, work: Callable[[], Result]) -> Result:
        """Run `work` on copies of the weights, lazy ones too, in the widest type that works."""
        inspector = self.probe.inspector

        def prepared() -> list[Result]:
            with inspector.without_dropout() as self._dropout:
                self.failure = self._warm_up()
            if self.failure is not None and self.float_type == "float64":
                return []
            # Deferred sizes are known now, and outside that scope the dropout rates are real.
            self._descriptions = {path: self.probe.describe(path) for path in self.probe.layers}
            self.layers = weighted_layers(self.probe)
            with inspector.without_dropout() as self._dropout:
                return [work()]

        for self.float_type in ("float64", "float32"):
            if done := self.probe.run_on_copies(prepared, self.float_type, self.loss_fn):
                break
        return done[0]

    def _warm_up(self) -> Exception | None:
        probe = self.probe
        before = probe.weights()
        failure = None
        for mode in self.modes:
            try:
                self._call_packed_or_unpacked(mode)
            except Exception as error:
                failure = failure or error
        created = [name for name in probe.model.state() if name not in before]
        fresh = {
            n: np.full_like(w, n.endswith("var"))
            for n, w in probe.weights().items()
            if n in created and "running_" in n
        }
        probe.load(before | fresh)  # The training pass has moved the statistics.
        return failure

    def _call_packed_or_unpacked(self, mode: str) -> None:
        try:
            self.outputs(mode)
        except TypeError as error:  # A tuple may be one argument, and a dict may be keywords.
            if not isinstance(self.example, (tuple, list, Mapping)):
                raise
            self._unpacks_example = not self._unpacks_example
            try:
                self.outputs(mode)
            except Exception:
                self._unpacks_example = not self._unpacks_example
                raise error from None

    def forward(self) -> Any:
        inputs = self.probe.place(map_leaves(self._scaled, self.example))
        if not self._unpacks_example:
            return self._in_order(self._call(inputs))
        args, kwargs = ([], inputs) if isinstance(inputs, Mapping) else (inputs, {})
        return self._in_order(self.probe.model.forward(*args, **kwargs))

    def _scaled(self, leaf: Any) -> Any:
        return leaf * self.scale if self.scale != 1 and has_fractions(leaf) else leaf

    def _in_order(self, node: Any) -> Any:
        """Outputs are compared by position, so a dict gets the order of the first model's."""
        if isinstance(node, Mapping):
            keys = next((keys for keys in self._key_orders if set(keys) == set(node)), None)
            if keys is None:
                self._key_orders.append(keys := list(node))
            return node if list(node) == keys else {key: self._in_order(node[key]) for key in keys}
        return type(node)(map(self._in_order, node)) if type(node) in (list, tuple) else node

    def outputs(self, mode: str, compiled: Sequence[str] = (), scale: float = 1.0) -> list[Values]:
        inspector = self.probe.inspector
        with inspector.mode(mode == "train", False), ExitStack() as scopes:
            scopes.enter_context(attribute(self, "scale", scale))
            for path in compiled:
                scopes.enter_context(inspector.compiling(path))
            return numpy_leaves(self.forward())

    def draws(self, mode: str, weights: Weights) -> bool:
        """Whether the outputs depend on the seed."""
        results = []
        for seed in range(_NUM_SEEDS):
            self.probe.load(weights)
            self.probe.seed(seed)
            results.append(self.outputs(mode))
            if worst_error(results[0], results[-1]) > 1e-4:
                return True
        return False

    def trace(
        self,
        forward_pass: ForwardPass,
        hook: LayerHook | None = None,
        on_output: Callable[[Any], None] | None = None,
    ) -> ForwardPass:
        """Run and fill `forward_pass`. `on_output` gets the native outputs, with their graph."""
        inspector, entered = self.probe.inspector, []

        def around(path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            entered.append(path)
            count = len(entered)
            first_input = self._first_array((args, kwargs))
            call = LayerCall(path, self.probe.type_of(path), *self._descriptions[path], first_input)
            if hook is not None:
                args, kwargs = self._patched((args, kwargs), call.input, hook.before(call))
            output = forward(*args, **kwargs)
            if len(entered) > count:
                return output
            call.output = self._first_array(output)
            forward_pass.calls.append(call)
            return output if hook is None else self._patched(output, call.output, hook.after(call))

        self._dropout.clear()
        self.scale = forward_pass.scale
        try:
            with inspector.mode(forward_pass.mode == "train", on_output is not None):
                with inspector.intercepting(around, split=True):
                    output = self.forward()
                forward_pass.outputs, forward_pass.dropout = (
                    numpy_leaves(output),
                    list(self._dropout),
                )
                if on_output is not None:
                    on_output(output)
        finally:
            forward_pass.order = list(dict.fromkeys(entered))
            forward_pass.keys = list(self._key_orders)
            self.scale = 1.0
        return forward_pass

    def _first_array(self, tree: Any) -> Values | None:
        first = next((leaf for leaf in leaves(tree) if self.probe.arrays.is_array(leaf)), None)
        return None if first is None else tree_to_numpy(first)

    def _patched(self, tree: Any, held: Values | None, wanted: Values | None) -> Any:
        """Give the first array other values. Adding the difference lets gradients pass."""
        if wanted is None or held is None or held.dtype.kind != "f":
            return tree
        with np.errstate(invalid="ignore"):
            difference = np.nan_to_num(wanted - held, posinf=0, neginf=0).astype(held.dtype)
        if not difference.any():
            return tree
        arrays = self.probe.arrays
        first = next(leaf for leaf in leaves(tree) if arrays.is_array(leaf))
        moved = first + arrays.from_numpy(difference, arrays.device_of(first))
        return map_leaves(lambda leaf: moved if leaf is first else leaf, tree)
