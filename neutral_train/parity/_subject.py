"""A live model under comparison: on copies, in float64 if it can, and without dropout."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol, TypeVar

import numpy as np

from neutral_train._checks import type_name
from neutral_train._nested import leaves, map_leaves
from neutral_train.backend.registry import frameworks
from neutral_train.debug._look import Look, arrays_in, on_host
from neutral_train.errors import UsageError
from neutral_train.parity._evidence import Pass, Step, Values
from neutral_train.parity._units import Unit, units_of

Result = TypeVar("Result")


class Guide(Protocol):
    """Sees each layer's input and output, and may return other values to go on with."""

    def before(self, step: Step) -> Values | None: ...

    def after(self, step: Step) -> Values | None: ...


def checked_example(example: Any) -> Any:
    example = on_host(example)
    if not arrays_in(example):
        raise UsageError(
            f"example must be the model's input as NumPy arrays, not {type_name(example)}. Give "
            "several inputs in a tuple."
        )
    return example


class Subject:
    units: list[Unit]
    float_type: str

    def __init__(
        self, model: Any, example: Any, modes: tuple[str, ...], loss_fn: Any = None
    ) -> None:
        self.look, self.example, self.modes, self.loss_fn = Look(model), example, modes, loss_fn
        self.title = f"{frameworks()[self.look.backend.name].title} {self.look.type_of('')}"
        self.own_type = self.look.model.float_type
        self._spreads = isinstance(example, (tuple, list))
        self._dropout: list[float] = []
        self.failure: Exception | None = None  # Of a plain pass, in every float type.

    def examine(self, work: Callable[[], Result]) -> Result:
        """Run `work` with the weights born, in the widest type that the model runs in."""
        inspector = self.look.inspector

        def prepared() -> list[Result]:
            with inspector.without_dropout() as self._dropout:
                self.failure = self._first_passes()
            if self.failure is not None and self.float_type == "float64":
                return []
            # Deferred sizes are known now, and outside that scope the dropout rates are real.
            self.descriptions = {path: self.look.describe(path) for path in self.look.layers}
            self.units = units_of(self.look)
            with inspector.without_dropout() as self._dropout:
                return [work()]

        for self.float_type in ("float64", "float32"):
            if done := self.look.aside(prepared, self.float_type, self.loss_fn):
                break
        return done[0]

    def _first_passes(self) -> Exception | None:
        look = self.look
        before = look.weights()
        failure = None
        for mode in self.modes:
            try:
                self._call_in_either_way(mode)
            except Exception as error:
                failure = failure or error
        born = [name for name in look.model.state() if name not in before]
        fresh = {
            n: np.full_like(w, n.endswith("var"))
            for n, w in look.weights().items()
            if n in born and "running_" in n
        }
        look.load(before | fresh)  # The training pass has moved the statistics.
        return failure

    def _call_in_either_way(self, mode: str) -> None:
        try:
            self.outputs(mode)
        except TypeError as error:  # A tuple may be one argument, and a dict may be keywords.
            if not isinstance(self.example, (tuple, list, dict)):
                raise
            self._spreads = not self._spreads
            try:
                self.outputs(mode)
            except Exception:
                self._spreads = not self._spreads
                raise error from None

    def forward(self, inputs: Any = None) -> Any:
        inputs = self.look.place(self.example) if inputs is None else inputs
        if not self._spreads:
            return self.look.model.forward(inputs)
        is_named = isinstance(inputs, dict)
        return self.look.model.forward(**inputs) if is_named else self.look.model.forward(*inputs)

    def outputs(self, mode: str, compiled: str | None = None) -> list[Values]:
        inspector = self.look.inspector
        scope = nullcontext() if compiled is None else inspector.compiling(compiled)
        with inspector.mode(mode == "train", False), scope:
            return arrays_in(self.forward())

    def trace(
        self, found: Pass, guide: Guide | None = None, then: Callable[[Any], None] | None = None
    ) -> Pass:
        """Fill `found` with one pass. `then` gets the native outputs, with gradients recorded."""
        inspector, entered = self.look.inspector, []

        def around(path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            entered.append(path)
            count = len(entered)
            step = Step(
                path, self.look.type_of(path), *self.descriptions[path], self._first((args, kwargs))
            )
            if guide is not None:
                args, kwargs = self._forced((args, kwargs), step.input, guide.before(step))
            output = forward(*args, **kwargs)
            if len(entered) > count:
                return output
            step.output = self._first(output)
            found.steps.append(step)
            return output if guide is None else self._forced(output, step.output, guide.after(step))

        self._dropout.clear()
        try:
            with inspector.mode(found.mode == "train", then is not None):
                with inspector.intercepting(around, split=True):
                    output = self.forward()
                found.outputs, found.dropout = arrays_in(output), list(self._dropout)
                if then is not None:
                    then(output)
        finally:
            found.order = list(dict.fromkeys(entered))
        return found

    def _first(self, tree: Any) -> Values | None:
        first = next((leaf for leaf in leaves(tree) if self.look.arrays.is_array(leaf)), None)
        return None if first is None else on_host(first)

    def _forced(self, tree: Any, held: Values | None, wanted: Values | None) -> Any:
        """Give the first array other values. Adding the difference lets gradients pass."""
        if wanted is None or held is None or held.dtype.kind != "f":
            return tree
        with np.errstate(invalid="ignore"):
            difference = np.nan_to_num(wanted - held, posinf=0, neginf=0).astype(held.dtype)
        if not difference.any():
            return tree
        arrays = self.look.arrays
        first = next(leaf for leaf in leaves(tree) if arrays.is_array(leaf))
        moved = first + arrays.from_numpy(difference, arrays.device_of(first))
        return map_leaves(lambda leaf: moved if leaf is first else leaf, tree)
