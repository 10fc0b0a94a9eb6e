"""Verifies a conversion: each operator against MXNet, then the code that joins them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from neutral_train.utils.text import shapes_text
from neutral_train_convert.building import ConvertedModel
from neutral_train_convert.checks.differences import InputNeeded, Mismatch
from neutral_train_convert.checks.operator_check import OperatorCheck
from neutral_train_convert.checks.steps import Key, plans
from neutral_train_convert.checks.wiring_check import WiringCheck
from neutral_train_convert.export import ExampleInput, Shape
from neutral_train_convert.helpers.checking import Tensors
from neutral_train_convert.mxnet_graphs.eager import check_eager
from neutral_train_convert.mxnet_graphs.examples import examples
from neutral_train_convert.mxnet_graphs.running import CannotRun, Reference, to_mxnet
from neutral_train_convert.mxnet_graphs.shapes import other_shapes, semantics_of

_ONE_VALUE = "more than 1 value per channel"  # What PyTorch's BatchNorm needs to train.


@dataclass
class Verification:
    shapes: list[list[Shape]]  # Of the inputs, for each size that was checked.
    worst: dict[str, float]  # Of the operators, by "output", "gradient" or "slope".
    in_float32: list[str]  # The operators that were not compared in float64.
    notes: list[str]
    example: list[torch.Tensor]
    changed: Tensors  # Other weights, by the module's names.
    training_outputs: list[torch.Tensor]

    @property
    def float_type(self) -> str:
        return "float32" if self.in_float32 else "float64"

    def __str__(self) -> str:
        words = {"output": "outputs", "gradient": "gradients", "slope": "numerical slopes"}
        found = [
            f"{word} within {self.worst[k]:.0e}" for k, word in words.items() if k in self.worst
        ]
        but = f" ({', '.join(self.in_float32)} in float32)" * bool(self.in_float32)
        sizes = " and at ".join(map(shapes_text, self.shapes))
        errors = f": each operator's {' and '.join(found)}" * bool(found)
        return f"Verified against MXNet in float64{but}, at {sizes}{errors}."


def verify(converted: ConvertedModel, inputs: Sequence[ExampleInput]) -> Verification:
    """Raise `Mismatch` unless the converted model computes what MXNet does."""
    given = dict(zip(converted.inputs, inputs, strict=True))
    example = examples(converted.export, given)
    is_made_up = not any(isinstance(each, np.ndarray) for each in inputs)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                return _Check(converted, given).run(example, is_strict=is_made_up)
            except InputNeeded:  # It may take a root or a logarithm.
                if not is_made_up:
                    raise
                return _Check(converted, given, abs).run(example, is_strict=False)
    except Mismatch as error:
        if _ONE_VALUE not in str(error) or any(len(x) > 1 for x in example.values()):
            raise
        refusal = error
    # Unlike MXNet's, PyTorch's BatchNorm refuses to train on one value.
    try:
        report = verify(converted, [(2, *x.shape[1:]) for x in example.values()])
    except CannotRun:
        raise Mismatch(f"{refusal} The graph takes no larger batch.") from None
    if not is_made_up:
        report.notes.append("Random inputs stood in for yours: BatchNorm needs two samples.")
    return report


class _Check:
    def __init__(
        self, converted: ConvertedModel, given: Mapping[str, ExampleInput], adjust: Any = np.asarray
    ) -> None:
        self._converted, self._export = converted, converted.export
        self._given, self._adjust = given, adjust
        is_wide = any(w.dtype == np.float64 for w in self._export.weights.values())
        float_type = torch.float64 if is_wide else torch.float32
        self._weights = {name: _tensor(w, float_type) for name, w in self._export.weights.items()}
        self._plans = plans(self._export)
        references = {plan: Reference(plan.text, plan.graph) for plan in set(self._plans.values())}
        self._references = {mode: references[plan] for mode, plan in self._plans.items()}
        with semantics_of(self._references[True].content):
            self._their_weights = {name: to_mxnet(w) for name, w in self._weights.items()}
        self._operators = OperatorCheck(self._export.origin, float_type)
        self._wiring = WiringCheck(converted, self._plans, self._weights, float_type)
        self._notes: list[str] = []

    def run(self, arrays: Mapping[str, Any], is_strict: bool) -> Verification:
        example = {name: torch.from_numpy(self._adjust(x)) for name, x in arrays.items()}
        for training in (True, False):
            self._check_operators(example, training, is_first=True)
        outputs = self._wiring.run(example, self._operators.learnt)
        if is_strict and self._wiring.met_nan:
            raise InputNeeded("It gives NaN.")
        shapes = [[tuple(x.shape) for x in example.values()]]
        if other := self._check_another_size(example):
            shapes.append(other)
        else:
            self._wiring.compare(example, False, {})
        if blind := sorted(
            {n for (_, n), is_finite in self._wiring.finite.items() if not is_finite}
        ):
            raise InputNeeded(
                f"Output {blind[0]} of {self._export.origin} has no finite value on this input, so "
                "it cannot be verified. Give a real input, as a .npy file."
            )
        operators, places = self._operators, self._converted.source.places
        self._notes += [
            f"{name} {text}." for text, own in operators.remarks.items() for name in sorted(own)
        ]
        changed = {
            place: w for name, w in self._wiring.changed.items() for place in places[name][:1]
        }
        return Verification(
            shapes,
            operators.worst,
            sorted(operators.in_float32),
            list(dict.fromkeys(self._notes)),
            list(example.values()),
            changed,
            outputs,
        )

    def _check_operators(self, example: Tensors, training: bool, is_first: bool) -> None:
        plan, reference = self._plans[training], self._references[training]
        given: dict[Key, torch.Tensor] = dict((self._weights | dict(example)).items())
        edges = [edge for step in plan.steps for edge in step.outputs]
        with semantics_of(reference.content):
            inputs = {name: to_mxnet(x) for name, x in example.items()}
        values = reference.values(edges, self._their_weights | inputs, training)
        if is_first and self._export.block is not None:
            self._notes += check_eager(self._export, plan.graph, reference, values, given, training)
        self._operators.run(plan, reference, values, given, training, probes=is_first)

    def _check_another_size(self, example: Tensors) -> list[Shape] | None:
        """A rule or the writer may have baked in a length."""
        first = {name: tuple(x.shape) for name, x in example.items()}
        nodes = {mode: {step.node for step in plan.steps} for mode, plan in self._plans.items()}
        modes = [False] if nodes[True] <= nodes[False] else [False, True]
        for shapes in other_shapes(self._export, first):
            resized = {
                name: _resized(each, shape) if isinstance(each, np.ndarray) else shape
                for (name, each), shape in zip(self._given.items(), shapes, strict=True)
            }
            arrays = examples(self._export, resized)
            other = {name: torch.from_numpy(self._adjust(x)) for name, x in arrays.items()}
            try:
                for training in modes:
                    self._check_operators(other, training, is_first=False)
            except (CannotRun, Mismatch) as error:
                if isinstance(error, CannotRun) or _ONE_VALUE in str(error):
                    continue  # Some operators refuse a size only when they run.
                raise
            for training in modes:
                self._wiring.compare(other, training, {})
            return shapes
        return None


def _tensor(array: Any, float_type: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return tensor.to(float_type) if tensor.is_floating_point() else tensor


def _resized(array: Any, shape: Shape) -> Any:
    """Repeat or cut each axis, so that real ids stay ids."""
    return array[
        np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))
    ]
