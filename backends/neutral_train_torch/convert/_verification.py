"""Runs the original graph and its port side by side, and keeps the original's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from neutral_train._checks import listing
from neutral_train._text import last_line, shapes_text
from neutral_train.backend._graphs import GraphRunner
from neutral_train.errors import ConversionError
from neutral_train_torch.convert._helpers import checking
from neutral_train_torch.convert._port import Port

# MXNet rounds some operators' settings and coordinates to float32, even in a float64 graph.
_LIMITS = {
    "float64": {"output": 1e-6, "gradient": 1e-5, "slope": 1e-3},
    "float32": {"output": 1e-4, "gradient": 1e-2},
}
_WIDEST_LIMITS = {"output": 1e-3, "gradient": 5e-2, "slope": 1e-3}
_CASES = (("eval", "own"), ("eval", "changed"), ("train", "changed"))
_STEP = 1e-9  # Of the central differences: small, to cross few of the ReLUs' kinks.


class Mismatch(ConversionError):
    _exit_status = 1


class _CannotRun(ConversionError):
    pass


@dataclass
class Proof:
    float_type: str
    shapes: list[tuple[int, ...]]
    recording: dict[str, torch.Tensor]
    cases: list[dict[str, Any]] = field(default_factory=list)
    worst: dict[str, float] = field(default_factory=dict)  # By "output", "gradient" or "slope".
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        words = {"output": "outputs", "gradient": "gradients", "slope": "numerical slopes"}
        found = " and ".join(
            f"{words[kind]} within {error:.0e}" for kind, error in self.worst.items()
        )
        return (
            f"Verified against MXNet in {self.float_type}, at {shapes_text(self.shapes)}: {found}."
        )


def verify(port: Port, runner: GraphRunner, example: Sequence[NDArray[Any]]) -> Proof:
    try:
        return _Verification(port, runner, example, "float64").run()
    except _CannotRun:
        return _Verification(port, runner, example, "float32").run()


class _Verification:
    def __init__(
        self, port: Port, runner: GraphRunner, example: Sequence[NDArray[Any]], float_type: str
    ) -> None:
        self._port, self._runner, self._float_type = port, runner, float_type
        self._example = dict(zip(port.inputs, example, strict=True))
        self._recording = {f"input/{n}": torch.tensor(x) for n, x in enumerate(example)}
        self._proof = Proof(float_type, [x.shape for x in example], self._recording)
        self._random = torch.Generator().manual_seed(0)
        self._graph_names = {places[0]: weight for weight, places in port.source.places.items()}

    def run(self) -> Proof:
        for mode, weights in _CASES:
            case = {
                "name": f"{mode}, {weights} weights",
                "training": mode == "train",
                "weights": weights,
            }
            self._check(
                case | {"float_type": self._float_type, "limits": dict(_LIMITS[self._float_type])},
                mode,
            )
            if weights == "own":
                self._change_weights()
        if not self._proof.worst:
            raise ConversionError(
                "No output could be compared: all depend on the order of equal values."
            )
        return self._proof

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self._random)

    def _change_weights(self) -> None:
        """Fresh weights hide mistakes: every BatchNorm starts alike, and much starts at zero."""
        port, changed = self._port, {}
        state = port.model.state_dict()
        for place, weight in self._graph_names.items():
            values = state[place]
            if weight in port.export.constants or not values.is_floating_point():
                continue
            if place.endswith("running_var"):
                changed[place] = values * (0.3 * self._noise(values)).exp()
            elif sum(side > 1 for side in values.shape) <= 1:
                changed[place] = values + 0.2 * self._noise(values)
            elif not values.any():
                changed[place] = 0.5 * self._noise(values) / values[0].numel() ** 0.5
        self._recording |= {f"changed/{place}": values for place, values in changed.items()}
        self._calibrate()

    def _calibrate(self) -> None:
        """With statistics that fit the example, its signal neither dies out nor saturates."""
        case = {"name": "", "training": True, "weights": "changed", "float_type": self._float_type}
        model = checking.prepared(self._port.model, self._recording, case)
        norms = {
            path: layer
            for path, layer in model.named_modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        }
        for layer in norms.values():
            layer.momentum = 1.0
        if norms:
            self._ours(model, case)
        for path, layer in norms.items():
            assert layer.running_mean is not None and layer.running_var is not None
            variance = layer.running_var + 0.1 * layer.running_var.mean()
            self._recording[f"changed/{path}.running_mean"] = layer.running_mean.float()
            self._recording[f"changed/{path}.running_var"] = variance.float()

    def _ours(self, model: nn.Module, case: dict[str, Any]) -> dict[str, torch.Tensor]:
        try:
            return checking.results(model, self._recording, case)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise _CannotRun(
                f"The converted model fails on {shapes_text(self._proof.shapes)}: "
                f"{last_line(error)}"
            ) from error

    def _theirs(self, graph: str, values: dict[str, Any], is_training: bool) -> list[Any]:
        try:
            return self._runner.outputs(graph, values, is_training, self._float_type)
        except ConversionError as error:
            raise _CannotRun(str(error)) from error

    def _check(self, case: dict[str, Any], mode: str) -> None:
        export, name = self._port.export, case["name"]
        graph = export.graphs.get(mode) or next(iter(export.graphs.values()))
        changed = checking.under(f"{case['weights']}/", self._recording)
        values = export.weights | self._example
        values |= {self._graph_names[place]: tensor.numpy() for place, tensor in changed.items()}
        outputs = self._theirs(graph, values, case["training"])
        if any(output is None for output in outputs):
            self._proof.notes.append(
                f"Not compared ({name}): outputs that depend on how `topk` orders equal values."
            )
        expected = {f"output/{n}": torch.tensor(y) for n, y in enumerate(outputs) if y is not None}
        weighting = [self._weighting(y) for y in outputs] if case["training"] else []
        for n, weights in enumerate(weighting):
            if weights is not None:
                self._recording[f"{name}/weighting/{n}"] = torch.tensor(weights)
        found = self._ours(checking.prepared(self._port.model, self._recording, case), case)
        self._require(found, expected, case)
        if checking.under("gradient/", found):
            expected |= self._check_gradients(found, case, graph, values, weighting)
        self._recording |= {f"{name}/{key}": tensor for key, tensor in expected.items()}
        self._proof.cases.append(case)

    def _weighting(self, output: Any) -> NDArray[Any] | None:
        """Each output counts about the same, whatever its scale."""
        if output is None or output.dtype.kind != "f" or not np.isfinite(output).all():
            return None
        noise = torch.randn(output.shape, generator=self._random).numpy()
        return np.asarray(noise / max(float(np.abs(output).mean()), 1e-20), np.float32)

    def _check_gradients(
        self,
        found: checking.Tensors,
        case: dict[str, Any],
        graph: str,
        values: dict[str, Any],
        weighting: list[Any],
    ) -> dict[str, torch.Tensor]:
        names = self._graph_names | {f"input {n}": name for n, name in enumerate(self._example)}
        wanted = {key: names[key] for key in checking.under("gradient/", found)}
        gradients = self._runner.gradients(graph, values, weighting, self._float_type)
        why, mismatch = "MXNet has no backward pass for this graph on a CPU", None
        if gradients is not None:
            whole = {
                key: gradients.get(name, np.zeros(values[name].shape))
                for key, name in wanted.items()
            }
            expected = {
                f"gradient/{key}": checking.sample(torch.from_numpy(g)).double().clone()
                for key, g in whole.items()
            }
            try:
                return self._require(found, expected, case)
            except Mismatch as error:
                why, mismatch = (
                    "MXNet's backward pass is not the derivative of its forward pass",
                    error,
                )
        if self._float_type != "float64":
            if mismatch is not None:
                raise mismatch
            self._proof.notes.append(f"{why}, so the gradients were not compared.")
            return {}
        slopes = {
            f"slope/{n}": self._slope(graph, values, weighting, list(wanted.values()), n)
            for n in range(2)
        }
        try:
            self._require(found, slopes, case)
        except Mismatch as error:
            raise mismatch or error from None
        self._proof.notes.append(
            f"{why}. PyTorch's agrees with central differences of MXNet's outputs."
        )
        return slopes

    def _slope(
        self,
        graph: str,
        values: dict[str, Any],
        weighting: list[Any],
        names: list[str],
        number: int,
    ) -> torch.Tensor:
        sides = []
        for step in (_STEP, -_STEP):
            moved = {name: torch.tensor(values[name], dtype=torch.float64) for name in names}
            for tensor in moved.values():
                part = checking.sample(tensor)
                part += step * checking.direction(len(part), number)
            sides.append(
                self._theirs(graph, values | {n: t.numpy() for n, t in moved.items()}, True)
            )
        terms = (
            ((a - b) * w).sum() for a, b, w in zip(*sides, weighting, strict=True) if w is not None
        )
        return torch.tensor(sum(terms) / (2 * _STEP))

    def _require(
        self, found: checking.Tensors, expected: dict[str, torch.Tensor], case: dict[str, Any]
    ) -> dict[str, torch.Tensor]:
        measured = checking.errors(found, expected)
        if checking.beyond_limits(measured, case):
            case["limits"] = self._limits_above_the_noise(found, case)
        if faults := checking.beyond_limits(measured, case):
            raise Mismatch(
                f"The conversion of {self._port.export.origin} differs from MXNet ({case['name']}, "
                f"{self._float_type}): {listing(faults, 3)}."
            )
        for name, error in measured.items():
            kind = name.partition("/")[0]
            self._proof.worst[kind] = max(error, self._proof.worst.get(kind, 0))
        return expected

    def _limits_above_the_noise(
        self, found: checking.Tensors, case: dict[str, Any]
    ) -> dict[str, float]:
        """A deep net may magnify a float32 rounding. See how far one moves the port itself."""
        model = checking.prepared(self._port.model, self._recording, case)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(1e-7 * parameter * self._noise(parameter))
        limits = dict(case["limits"])
        for name, error in checking.errors(self._ours(model, case), found).items():
            kind = name.partition("/")[0]
            limits[kind] = max(limits[kind], min(30 * error, _WIDEST_LIMITS[kind]))
        return limits
