"""Runs the original graph and its port side by side, and keeps the original's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from neutral_train.errors import ConversionError
from neutral_train.utils.checks import listing
from neutral_train.utils.text import last_line, shapes_text
from neutral_train_convert import changed_weights, slopes
from neutral_train_convert.export import GraphRunner
from neutral_train_convert.graph import parse_graph
from neutral_train_convert.helpers import checking
from neutral_train_convert.port import Port

# MXNet rounds some operators' settings and coordinates to float32, even in a float64 graph.
_LIMITS = {
    "float64": {"output": 1e-6, "gradient": 1e-5, "slope": 1e-3},
    "float32": {"output": 1e-4, "gradient": 1e-2},
}
_WIDEST_LIMITS = {"output": 1e-3, "gradient": 5e-2, "slope": 1e-3}
_CASES = (("eval", "own"), ("eval", "changed"), ("train", "changed"))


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
    met_nan: bool = False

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
        return self._proof

    def _change_weights(self) -> None:
        changed = changed_weights.changed_weights(self._port, self._random)
        self._recording |= {f"changed/{place}": values for place, values in changed.items()}
        # With statistics that fit the example, its signal neither dies out nor saturates.
        case = {"name": "", "training": True, "weights": "changed", "float_type": self._float_type}
        model = checking.prepared(self._port.model, self._recording, case)
        if norms := changed_weights.batch_norms(model).values():
            for layer in norms:
                layer.momentum = 1.0
            self._ours(model, case)
            statistics = changed_weights.statistics_of(model)
            self._recording |= {f"changed/{place}": values for place, values in statistics.items()}

    def _ours(self, model: nn.Module, case: dict[str, Any]) -> dict[str, torch.Tensor]:
        try:
            return checking.results(model, self._recording, case)
        except Exception as error:  # A rule of the user's may have written anything.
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
        for n, output in enumerate(outputs):
            self._proof.met_nan |= output is not None and bool(np.isnan(output).any())
            if output is not None and output.size and not np.isfinite(output).any():
                outputs[n] = None
                self._proof.notes.append(f"Not compared ({name}): output {n}, which is not finite.")
        if all(output is None for output in outputs):
            return
        expected = {f"output/{n}": torch.tensor(y) for n, y in enumerate(outputs) if y is not None}
        weighting = [self._weighting(y) for y in outputs] if case["training"] else []
        for n, weights in enumerate(weighting):
            if weights is not None:
                self._recording[f"{name}/weighting/{n}"] = torch.tensor(weights)
        found = self._ours(checking.prepared(self._port.model, self._recording, case), case)
        self._require(found, expected, case)
        if checking.under("gradient/", found):
            expected |= self._check_gradients(found, case, graph, values, weighting)
        elif case["training"]:
            self._proof.notes.append("No gradient was compared: no finite output has one.")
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
        why = "MXNet has no backward pass for this graph on a CPU"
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
            except Mismatch:
                if not self._runner.has_a_faulty_backward(graph):
                    raise
                why = "MXNet's backward pass is not the derivative of its forward pass"
        if self._float_type != "float64" or slopes.stops_gradients(parse_graph(graph, "")):
            self._proof.notes.append(f"{why}, so the gradients were not compared.")
            return {}
        leaves = {name: values[name] for name in wanted.values()}
        for step in slopes.STEPS:
            expected = slopes.slopes(
                lambda moved: self._theirs(graph, {**values, **moved}, True),
                leaves,
                weighting,
                step,
            )
            if not checking.beyond_limits(checking.errors(found, expected), case):
                break
        self._proof.notes.append(
            f"{why}. PyTorch's agrees with central differences of MXNet's outputs."
        )
        return self._require(found, expected, case)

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
                parameter.add_(
                    1e-7 * parameter * torch.randn(parameter.shape, generator=self._random)
                )
        limits = dict(case["limits"])
        for name, error in checking.errors(self._ours(model, case), found).items():
            kind = name.partition("/")[0]
            limits[kind] = max(limits[kind], min(30 * error, _WIDEST_LIMITS[kind]))
        return limits
