"""Holds the generated module to the rules' statements, run one by one along the graph's edges.

Both sides are PyTorch, so they agree to the last bit unless the writer changed the arithmetic.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from neutral_train.utils.checks import listing
from neutral_train.utils.text import last_line, printable, shapes_text
from neutral_train_convert.building import ConvertedModel
from neutral_train_convert.checks import perturbation
from neutral_train_convert.checks.differences import (
    Mismatch,
    gradient_errors,
    kind_of,
    relative_error,
)
from neutral_train_convert.checks.steps import Key, Plan
from neutral_train_convert.helpers.checking import Repeatable, Tensors, flattened

_LIMIT = 1e-6  # In float64 too, which leaves room for what a deep net makes of a rounding.


class _Results(NamedTuple):
    outputs: list[torch.Tensor]
    arrays: dict[str, torch.Tensor]  # The inputs and the weights afterwards, with gradients.
    draws: int


class WiringCheck:
    def __init__(
        self,
        converted: ConvertedModel,
        plans: Mapping[bool, Plan],
        weights: Tensors,
        float_type: torch.dtype,
    ) -> None:
        self._converted, self._plans, self._float_type = converted, plans, float_type
        self._places = {name: places[0] for name, places in converted.source.places.items()}
        self._steps = [step for plan in plans.values() for step in plan.steps]
        self._weights = {
            k: weights[k]
            for s in self._steps
            for k in s.reads
            if k in weights and isinstance(k, str)
        }
        self._statistics = {name: path for s in self._steps for path, name in s.statistics.items()}
        still = {*converted.export.frozen, *converted.export.constants, *self._statistics}
        self._trained = {n for n, w in self._weights.items() if w.is_floating_point()} - still
        self.changed: dict[str, torch.Tensor] = {}  # By the graph's names.
        self.met_nan = False
        self.finite: dict[tuple[bool, int], bool] = {}  # Whether an output ever had a finite value.

    def run(self, example: Tensors, learnt: Collection[Key]) -> list[torch.Tensor]:
        """`learnt` holds weights that are known not to be indices. Return training's outputs."""
        self._check_what_trains()
        in_layers = {name for step in self._steps for name in step.weights.values()}
        movable = {
            name: values
            for name, values in self._weights.items()
            if (name in in_layers or name in learnt)
            and values.is_floating_point()
            and name not in self._converted.export.constants
            and name in self._places
        }
        variances = [name for name, path in self._statistics.items() if path.endswith("var")]
        self.changed = perturbation.perturbed(movable, variances)
        outputs, after, _ = self.compare(example, True, self.changed, differentiates=True)
        # With statistics that fit the example, its signal neither dies out nor saturates.
        for name in self._statistics.keys() & self.changed.keys():
            layer = self._converted.model.get_submodule(self._places[name].rpartition(".")[0])
            self.changed[name] = perturbation.batch_statistic(
                self.changed[name],
                after[name].to(self._float_type),
                getattr(layer, "momentum", 0),
                name in variances,
            )
        self.compare(example, False, self.changed)
        return outputs

    def _check_what_trains(self) -> None:
        state = self._converted.model.state_dict(keep_vars=True)
        places = self._converted.source.places
        for name, own in places.items():
            if any(state[place] is not state[own[0]] for place in own):
                raise self._mismatch(f"{listing(own)} are not tied")
            if (
                name in self._weights
                and not relative_error(state[own[0]], self._weights[name]) == 0
            ):
                raise self._mismatch(f"{own[0]} does not hold the values of {name}")
        wanted = {place for name in self._trained for place in places.get(name, [name])}
        unread = {
            place for name, own in places.items() if name not in self._weights for place in own
        }
        if wrong := (wanted ^ {place for place, t in state.items() if t.requires_grad}) - unread:
            raise self._mismatch(f"what is frozen differs at {listing(sorted(wrong), 3)}")

    def compare(
        self, example: Tensors, training: bool, changed: Tensors, differentiates: bool = False
    ) -> _Results:
        mode = "training" if training else "evaluation"
        where = f"in {mode} at {shapes_text([tuple(x.shape) for x in example.values()])}"
        problem = ""
        for float_type in dict.fromkeys([self._float_type, torch.float64]):
            try:
                expected, found = (
                    self._run(is_module, example, training, changed, differentiates, float_type)
                    for is_module in (False, True)
                )
                problem = self._difference(found, expected)
            except Exception as error:  # A rule of the user's may have written anything.
                problem = problem or f"it fails with {last_line(error)}"
                raise self._mismatch(f"{problem}, {where}") from error
            if not problem:
                for n, y in enumerate(expected.outputs):
                    self.met_nan |= bool(y.isnan().any())
                    is_finite = not y.numel() or bool(y.isfinite().any())
                    self.finite[training, n] = self.finite.get((training, n)) or is_finite
                return expected
        raise self._mismatch(f"{problem}, {where}")

    def _run(
        self,
        is_module: bool,
        example: Tensors,
        training: bool,
        changed: Tensors,
        differentiates: bool,
        float_type: torch.dtype,
    ) -> _Results:
        def own(tensor: torch.Tensor, is_leaf: bool) -> torch.Tensor:
            kind = float_type if tensor.is_floating_point() else tensor.dtype
            tensor = tensor.detach().to(kind, copy=tensor.ndim < 2)  # Statistics are updated.
            return tensor.requires_grad_(is_leaf and differentiates and tensor.is_floating_point())

        arrays = {name: own(x.clone(), True) for name, x in example.items()}
        model = self._converted.model
        with torch.set_grad_enabled(differentiates):
            if is_module:
                state = dict([*model.named_parameters(), *model.named_buffers()])
                paths = {id(tensor): path for path, tensor in state.items()}
                held = model.state_dict(keep_vars=True)
                names = {paths[id(held[place])]: name for name, place in self._places.items()}
                state = {
                    p: own(changed.get(names.get(p, p), t) if p in names else t, t.requires_grad)
                    for p, t in state.items()
                }
                # Each layer once: PyTorch would not put back the weights of one with two names.
                by_slot = {
                    f"{path}.{role}".lstrip("."): state[paths[id(tensor)]]
                    for path, layer in model.named_modules()
                    for role, tensor in (layer._parameters | layer._buffers).items()
                    if tensor is not None
                }
                inputs = tuple(arrays.values())
                arrays |= {name: state[path] for path, name in names.items()}
                try:
                    with Repeatable(float_type) as mode:
                        result = torch.func.functional_call(
                            model.train(training), by_slot, inputs, tie_weights=False
                        )
                finally:
                    model.train()
            else:
                weights = (self._weights | dict(changed)).items()
                arrays |= {name: own(values, name in self._trained) for name, values in weights}
                with Repeatable(float_type) as mode:
                    result = self._plans[training].run(dict(arrays.items()), training, float_type)
            outputs = list(flattened(result))
            random = torch.Generator().manual_seed(0)
            terms = (
                [(y * weighting(y, random)).sum() for y in outputs if y.is_floating_point()]
                if differentiates
                else []
            )
            if terms := [each for each in terms if each.requires_grad]:
                torch.autograd.backward(terms)
        return _Results([y.detach() for y in outputs], arrays, mode.draws)

    def _difference(self, found: _Results, expected: _Results) -> str:
        if len(found.outputs) != len(expected.outputs):
            return f"it has {len(found.outputs)} outputs, not {len(expected.outputs)}"
        if found.draws != expected.draws:
            return f"it draws random values {found.draws} times, not {expected.draws}"
        errors = {}
        for n, (ours, theirs) in enumerate(zip(found.outputs, expected.outputs, strict=True)):
            if kind_of(ours) != kind_of(theirs):
                return f"output {n} holds {kind_of(ours)}, not {kind_of(theirs)}"
            errors[f"output {n}"] = relative_error(ours, theirs)
        for name in self._statistics:
            errors[name] = relative_error(found.arrays[name], expected.arrays[name])
        leaves = {name: x for name, x in expected.arrays.items() if x.requires_grad}
        pairs = {
            n: (_gradient(found.arrays.get(n, x.detach())), _gradient(x)) for n, x in leaves.items()
        }
        errors |= {f"the gradient of {n}": e for n, e in gradient_errors(pairs, 1e-4).items()}
        return listing([f"{what} is off by {e:.1e}" for what, e in errors.items() if e > _LIMIT], 3)

    def _mismatch(self, problem: str) -> Mismatch:
        origin = self._converted.export.origin
        return Mismatch(
            printable(f"The code written for {origin} differs from its graph: {problem}.")
        )


def _gradient(leaf: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def weighting(output: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """Random weights for an output's values. Each output counts about the same."""
    noise = torch.randn(output.shape, generator=random)
    scale = float(output.detach().nan_to_num(0, 0, 0).abs().mean()) if output.numel() else 0
    return noise / max(scale, 1e-20) if scale else noise
