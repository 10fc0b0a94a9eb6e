"""Judges each node's rule against MXNet's operator, on the same inputs.

No error carries over from one node to the next, so a network's depth does not matter.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from neutral_train.utils.text import last_line, printable, shapes_text
from neutral_train_convert.checks.differences import (
    Mismatch,
    distribution_gap,
    gradient_errors,
    kind_of,
    relative_error,
)
from neutral_train_convert.checks.finite_differences import slope_error
from neutral_train_convert.checks.steps import Arrays, Key, Plan, Step, key_of
from neutral_train_convert.graph import Node
from neutral_train_convert.helpers.checking import Repeatable
from neutral_train_convert.mxnet_graphs import faults
from neutral_train_convert.mxnet_graphs.running import CannotRun, Part, Reference, to_torch

# MXNet rounds some operators' settings to float32, even among float64 arrays.
LIMITS = {
    torch.float64: {"output": 1e-6, "gradient": 1e-5},
    torch.float32: {"output": 1e-4, "gradient": 1e-3},
}
_SLOPE_LIMIT = 1e-4
_OF_ANY_SIZE = ("Convolution", "BatchNorm", "Activation", "LeakyReLU", "elemwise_add", "clip")
_LARGEST_IN_FLOAT64 = 2**24  # Values in an operator's inputs.


class OperatorCheck:
    def __init__(self, origin: str, float_type: torch.dtype) -> None:
        self.origin, self.float_type = origin, float_type
        self.random = torch.Generator().manual_seed(0)
        self.worst: dict[str, float] = {}  # By "output", "gradient" or "slope".
        self.in_float32: set[str] = set()  # Operators.
        self.remarks: dict[str, set[str]] = {}  # With the operators that each is about.
        self.learnt: set[Key] = set()  # What a gradient reaches, which is therefore no index.
        self._nodes: set[Node] = set()
        self._calls: set[Any] = set()
        self._probed: set[Any] = set()

    def run(
        self,
        plan: Plan,
        reference: Reference,
        values: Mapping[Key, Any],
        given: Arrays,
        training: bool,
        probes: bool,
    ) -> None:
        """`values` are MXNet's, from one run of the whole graph on `given`."""
        reached = {key_of(edge) for edge in plan.graph.outputs} if training and probes else set()
        for step in reversed(plan.steps):  # As gradients go.
            part = reference.part(step.outputs, values)
            keys = list(dict.fromkeys([*part.keys.values(), *step.reads]))
            call = (
                step.code,
                repr(part.graph),
                *map(keys.index, [*step.values, *step.weights.values()]),
            )
            sized = (call, training, *((values[key].shape, values[key].dtype) for key in keys))
            if step.node in self._nodes and sized in self._calls:  # Both have had their turn.
                continue
            self._nodes.add(step.node)
            self._calls.add(sized)
            inputs = {key: given[key] if key in given else to_torch(values[key]) for key in keys}
            trial = _Trial(self, step, part, inputs, training)
            expected = [to_torch(values[edge]) for edge in step.outputs]
            trial.on_the_graphs_values(expected)
            pairs = zip(step.outputs, expected, strict=True)
            wanted = tuple(edge in reached and y.is_floating_point() for edge, y in pairs)
            if any(wanted):
                reached |= trial.differentiable
            # Without statistics or draws, what holds for training holds for evaluation.
            probe = (call, sized[2:], training if step.statistics or trial.draws else None)
            if probes and (probe, wanted) not in self._probed:
                self._probed |= {(probe, wanted), (probe, (False,) * len(wanted))}
                (trial.on_many_draws if trial.draws else trial.on_random_values)(expected, wanted)
        self.learnt |= reached

    def passed(self, errors: Mapping[str, float]) -> None:
        for what, error in errors.items():
            kind = what.split()[0]
            self.worst[kind] = max(error, self.worst.get(kind, 0))


class _Trial:
    """One node, with the inputs that it had in MXNet."""

    def __init__(
        self, check: OperatorCheck, step: Step, part: Part, inputs: Arrays, training: bool
    ) -> None:
        self._check, self._step, self._part, self._node = check, step, part, step.node
        self._inputs, self._training = inputs, training
        self._statistics = set(step.statistics.values())
        self._leaves = [
            key
            for key, x in inputs.items()
            if x.is_floating_point() and key not in self._statistics
        ]
        self.differentiable: set[Key] = set()
        self.draws = False

    def on_the_graphs_values(self, expected: Sequence[torch.Tensor]) -> None:
        float_type, before = self._check.float_type, torch.get_rng_state()
        found, arrays = self._ours(self._inputs, float_type, self._leaves)
        self.draws = not torch.equal(before, torch.get_rng_state())
        leaves = _leaves_of(found)
        self.differentiable = {key for key in self._leaves if id(arrays[key]) in leaves}
        errors = self._output_errors(found, expected)
        if self.draws:
            return
        if _beyond(errors, torch.float32) and not self._is_excused():
            self._require(errors, torch.float32, "the graph's values")

    def _is_excused(self) -> bool:
        """Whether ties, rounding or an overflow are all that sets the two sides apart."""
        inputs, base = self._inputs, self._check.float_type
        if faults.leaves_ties_open(self._node):
            self._remark("orders equal values in its own way, so it was compared without ties")
            return self._agree(self._untied(inputs), base, LIMITS[torch.float32]["output"])
        finite = {k: x.nan_to_num(0, 1, -1) if k in self._leaves else x for k, x in inputs.items()}
        try:
            limit = 1e-2  # Float64 vouches for the formula. Float32 may have a kernel of its own.
            if not self._agree(_in_type(finite, torch.float64), torch.float64, 1e-4):
                return False
        except CannotRun:
            limit = LIMITS[torch.float32]["output"]
            has_overflowed = not all((x.abs() < 1e15).all() for x in inputs.values())
            if not (has_overflowed or "Norm" in self._node.op):  # Of values that are nearly equal.
                return False
        for key in self.differentiable:  # Spread them out, but keep their scale.
            x = finite[key].clamp(-1e6, 1e6)
            finite[key] = x + self._noise(x) * x.square().mean().sqrt()
        return self._agree(finite, base, limit)

    def _agree(self, inputs: Arrays, float_type: torch.dtype, limit: float) -> bool:
        expected = self._part.outputs(inputs, self._training, float_type)
        errors = self._output_errors(self._ours(inputs, float_type)[0], expected)
        return max(errors.values()) <= limit

    def on_random_values(self, outputs: Sequence[torch.Tensor], wanted: Sequence[bool]) -> None:
        """A graph's own values may hide a mistake: fresh norms are alike, and signals die out."""
        outputs = self._shrink() or outputs
        weighting = self._weighting(outputs, wanted)
        is_large = sum(x.numel() for x in self._inputs.values()) > _LARGEST_IN_FLOAT64
        float_type = self._check.float_type
        if not (is_large or faults.computes_in_float32(self._node)):
            try:
                return self._probe(torch.float64, weighting)
            except CannotRun:
                pass
        if float_type == torch.float32:
            self._check.in_float32.add(self._node.rule_name)
        return self._probe(float_type, weighting)

    def _shrink(self) -> list[torch.Tensor] | None:
        """Go on with a corner of a large image, if the operator takes one. Return its outputs.

        Float64 is slow, and the whole image has been compared in float32.
        """
        if self._node.op not in _OF_ANY_SIZE:
            return None
        images = [key for key in self._inputs if key not in self._step.weights.values()]
        shapes = {self._inputs[key].shape for key in images}
        if len(shapes) != 1 or len(shape := shapes.pop()) < 4 or max(shape[2:]) < 12:
            return None
        # Each side keeps its remainder by the usual strides.
        corner: Any = (..., *(slice(min(n, 6 + n % 6)) for n in shape[2:]))
        small = {**self._inputs, **{key: self._inputs[key][corner].contiguous() for key in images}}
        try:
            outputs = self._part.outputs(small, self._training, self._check.float_type)
        except CannotRun:
            return None
        self._inputs = small
        return outputs

    def _probe(self, float_type: torch.dtype, weighting: Sequence[torch.Tensor | None]) -> None:
        for inputs, is_last in self._random_inputs(float_type):
            try:
                expected, after = self._theirs(inputs, float_type, weighting)
            except CannotRun:  # Such as a Cholesky factor, which needs the graph's own values.
                if is_last:
                    raise
                continue
            if all(y.isfinite().all() for y in expected):
                break
        is_weighted = any(w is not None for w in weighting)
        found, arrays = self._ours(inputs, float_type, self._leaves * is_weighted)
        errors = self._output_errors(found, expected)
        for path, name in self._step.statistics.items():
            if after and path.endswith("mean"):  # The variance has PyTorch's rule.
                errors["output of the running mean"] = relative_error(arrays[name], after[name])
        if faults.computes_in_float32(self._node):
            float_type = torch.float32
        self._require(errors, float_type, "random values")
        if not is_weighted:
            return None
        ours = self._gradients(found, arrays, weighting)
        if after is not None:
            theirs = {key: after[key] if key in after else 0 * ours[key] for key in ours}
            share = 1e-8 if float_type == torch.float64 else 1e-2
            by_key = gradient_errors({key: (ours[key], theirs[key]) for key in ours}, share, 1)
            errors = {f"gradient of {self._name(key)}": error for key, error in by_key.items()}
            if not (_beyond(errors, float_type) and faults.has_a_faulty_backward(self._node)):
                return self._require(errors, float_type, "random values")
        return self._hold_to_slopes(_in_type(inputs, torch.float64), weighting)

    def _hold_to_slopes(self, inputs: Arrays, weighting: Sequence[torch.Tensor | None]) -> None:
        """The two forward passes agree, and PyTorch's has float64 for every operator."""
        gradients = self._gradients(*self._ours(inputs, torch.float64, self._leaves), weighting)
        for key, gradient in gradients.items():
            if key not in self.differentiable and not faults.has_a_faulty_backward(self._node):
                continue  # Neither side has a gradient.

            def weighted(moved: torch.Tensor, key: Key = key) -> torch.Tensor:
                outputs = self._ours({**inputs, key: moved}, torch.float64)[0]
                pairs = zip(outputs, weighting, strict=True)
                return torch.cat([(y * w).flatten() for y, w in pairs if w is not None])

            error = slope_error(weighted, inputs[key], gradient, self._check.random, _SLOPE_LIMIT)
            if not error <= _SLOPE_LIMIT:
                raise self._mismatch(
                    f"the gradient of {self._name(key)} is {error:.1e} off its central differences"
                )
            self._check.passed({"slope": error})
            self._remark(
                "has no true backward pass in MXNet on a CPU, so its gradient was held to "
                "central differences"
            )

    def on_many_draws(self, outputs: Sequence[torch.Tensor], wanted: Sequence[bool]) -> None:
        """No two frameworks draw the same numbers, so compare their distributions."""
        inputs, float_type = self._inputs, self._check.float_type
        weighting = self._weighting(outputs, wanted)
        if self._theirs(inputs, float_type, weighting)[1] is None:
            weighting = [None] * len(weighting)
        leaves = self._leaves * any(w is not None for w in weighting)
        names = [f"output {n}" for _, n in self._step.outputs]
        names += [f"gradient of {self._name(key)}" for key in leaves]
        ours, theirs = [], []
        for _ in range(min(max(100_000 // max(outputs[0].numel(), 1), 24), 300)):
            found, arrays = self._ours(inputs, float_type, leaves)
            gradients = self._gradients(found, arrays, weighting) if leaves else {}
            ours.append([_corner(x) for x in (*found, *gradients.values())])
            expected, after = self._theirs(inputs, float_type, weighting)
            expected += [(after or {}).get(key, 0 * gradients[key]) for key in leaves]
            theirs.append([_corner(x) for x in expected])
        for n, name in enumerate(names):
            if (
                distribution_gap(*(torch.stack([x[n] for x in side]) for side in (ours, theirs)))
                > 1
            ):
                raise self._mismatch(f"{name} has another distribution")

    def _ours(
        self,
        inputs: Arrays,
        float_type: torch.dtype,
        leaves: Sequence[Key] = (),
    ) -> tuple[list[torch.Tensor], Arrays]:
        arrays = {**inputs, **{key: inputs[key].detach().requires_grad_() for key in leaves}}
        arrays |= {key: inputs[key].clone() for key in self._statistics}
        widens = float_type != self._check.float_type
        with self._blamed(), torch.enable_grad(), _without_inner_dropout(self._step.code.built()):
            with Repeatable(float_type) if widens else nullcontext():
                found = self._step.run(arrays, self._training, float_type)
            if not all(isinstance(each, torch.Tensor) for each in found):
                raise TypeError("it gives no tensor")
        return found, arrays

    def _gradients(
        self,
        found: Sequence[torch.Tensor],
        arrays: Arrays,
        weighting: Sequence[torch.Tensor | None],
    ) -> dict[Key, torch.Tensor]:
        pairs = zip(found, weighting, strict=True)
        with self._blamed(), torch.enable_grad():
            if terms := [(y * w).sum() for y, w in pairs if w is not None and y.requires_grad]:
                torch.autograd.backward(terms)
        leaves = ((arrays[key], arrays[key].grad) for key in self._leaves)
        gradients = (torch.zeros_like(x) if g is None else g for x, g in leaves)
        return dict(zip(self._leaves, gradients, strict=True))

    def _theirs(
        self, inputs: Arrays, float_type: torch.dtype, weighting: Sequence[torch.Tensor | None]
    ) -> tuple[list[torch.Tensor], dict[Key, torch.Tensor] | None]:
        if any(w is not None for w in weighting) and not faults.lacks_a_backward(self._node):
            leaves = [key for key in self._leaves if key in self._part.keys.values()]
            # Some operators fail if they are asked for the gradient of their ids.
            ids = {k for k in leaves if k not in self.differentiable and not inputs[k].frac().any()}
            for left_out in (set(), ids)[: 1 + bool(ids)]:
                with suppress(CannotRun):
                    asked = [key for key in leaves if key not in left_out]
                    outputs, after = self._part.differentiated(inputs, asked, weighting, float_type)
                    return outputs, {key: x for key, x in after.items() if key not in left_out}
        return self._part.outputs(inputs, self._training, float_type), None

    def _random_inputs(self, float_type: torch.dtype) -> Iterator[tuple[Arrays, bool]]:
        """Of any sign, then within (0, 1) as a root or a logarithm needs, then the graph's.

        Each comes with whether it is the last. What no gradient passes through stays as it is: it
        may hold indices, lengths or boxes.
        """
        inputs = self._untied(_in_type(self._inputs, float_type))
        moved = [
            key
            for key, x in inputs.items()
            if key in self.differentiable | self._statistics
            and not (key in self._step.weights.values() and x.ndim > 1 and x.any())
        ]
        for is_positive in () if faults.takes_boxes(self._node) else (False, True):
            fresh = {}
            for key in moved:
                noise = self._noise(inputs[key])
                if is_positive or any(
                    p.endswith("var") and n == key for p, n in self._step.weights.items()
                ):
                    fresh[key] = noise.sigmoid()
                elif key in self._step.weights.values():
                    fresh[key] = noise / math.sqrt(max(noise[0].numel(), 1) if noise.ndim else 1)
                else:
                    fresh[key] = 2.5 * noise  # Some pass 6, where many activations bend.
            yield self._untied({**inputs, **fresh}), False
        yield inputs, True

    def _untied(self, inputs: Arrays) -> Arrays:
        if not faults.leaves_ties_open(self._node):
            return inputs
        x = inputs[key := next(iter(inputs))]
        ranks = torch.randperm(x.numel(), generator=self._check.random).view(x.shape)
        return {
            **inputs,
            key: ((ranks + 0.5) / x.numel() - 0.5 if x.is_floating_point() else ranks).to(x),
        }

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        # Float32 is drawn much faster. A second draw keeps two values from being equal.
        noise = torch.randn(like.shape, generator=self._check.random).to(like)
        return noise + 1e-7 * noise.flatten().roll(1).view_as(noise)

    def _weighting(
        self, outputs: Sequence[torch.Tensor], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        pairs = zip(outputs, wanted, strict=True)
        return [self._noise(y) if is_wanted and self._leaves else None for y, is_wanted in pairs]

    def _output_errors(
        self, found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
    ) -> dict[str, float]:
        errors = {}
        for (_, n), ours, theirs in zip(self._step.outputs, found, expected, strict=True):
            if ours.shape != theirs.shape or kind_of(ours) != kind_of(theirs):
                got, right = (f"{kind_of(y)} of the shape {tuple(y.shape)}" for y in (ours, theirs))
                raise self._mismatch(f"output {n} holds {got}, not {right}")
            errors[f"output {n}"] = relative_error(ours, theirs)
        return errors

    def _require(self, errors: Mapping[str, float], float_type: torch.dtype, where: str) -> None:
        if beyond := _beyond(errors, float_type):
            raise self._mismatch(f"{beyond[0]} on {where}")
        self._check.passed(errors)

    def _name(self, key: Key) -> str:
        keys = [key_of(edge) for edge in self._node.inputs]
        return (
            f"input {keys.index(key)}"
            if key in keys
            else key
            if isinstance(key, str)
            else key[0].name
        )

    def _remark(self, text: str) -> None:
        self._check.remarks.setdefault(text, set()).add(self._node.rule_name)

    def _mismatch(self, problem: str) -> Mismatch:
        node, shapes = self._node, [tuple(self._inputs[k].shape) for k in self._part.keys.values()]
        mode = "training" if self._training else "evaluation"
        return Mismatch(
            printable(
                f"The conversion of {self._check.origin} differs from MXNet at {node.name} "
                f"({node.rule_name} of {shapes_text(shapes) or 'nothing'}, in {mode}): {problem}."
            )
        )

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A rule of the user's may have written anything.
            raise self._mismatch(f"its code fails with {last_line(error)}") from error


def _beyond(errors: Mapping[str, float], float_type: torch.dtype) -> list[str]:
    limits = LIMITS[float_type]
    return [
        f"{what} is off by {e:.1e}" for what, e in errors.items() if e > limits[what.split()[0]]
    ]


@contextmanager
def _without_inner_dropout(code: nn.Module) -> Iterator[None]:
    """On a CPU MXNet's recurrent layers ignore theirs."""
    rates = {m: rate for m in code.modules() if isinstance(rate := vars(m).get("dropout"), float)}
    for layer in rates:
        vars(layer)["dropout"] = 0.0
    yield
    for layer, rate in rates.items():
        vars(layer)["dropout"] = rate


def _in_type(arrays: Arrays, float_type: torch.dtype) -> dict[Key, torch.Tensor]:
    return {k: x.to(float_type) if x.dtype == torch.float32 else x for k, x in arrays.items()}


def _leaves_of(outputs: Sequence[torch.Tensor]) -> set[int]:
    """Return the ids of the tensors that a backward pass would reach."""
    leaves = {id(y) for y in outputs if y.requires_grad}
    waiting: list[Any] = [y.grad_fn for y in outputs]
    seen = {None}
    while waiting:
        if (function := waiting.pop()) not in seen:
            seen.add(function)
            leaves.add(id(getattr(function, "variable", None)))
            waiting += [each for each, _ in function.next_functions]
    return leaves


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    """Keep some thousands of values, and every axis."""
    while tensor.numel() > 8192:
        axis = tensor.shape.index(max(tensor.shape))
        tensor = tensor.narrow(axis, 0, tensor.shape[axis] // 2)
    return tensor.detach().clone()
