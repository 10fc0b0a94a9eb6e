"""Runs the graph and the converted model side by side, and keeps MXNet's results."""

import math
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
from neutral_train_convert import finite_differences, perturbation
from neutral_train_convert.building import ConvertedModel
from neutral_train_convert.export import ExampleInput, Values
from neutral_train_convert.graph import Graph, parse_graph
from neutral_train_convert.helpers import checking
from neutral_train_convert.inputs import first_layers
from neutral_train_convert.mxnet_graphs import running
from neutral_train_convert.mxnet_graphs.faults import has_a_faulty_backward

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
class Verification:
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


def verify(converted: ConvertedModel, inputs: Sequence[ExampleInput]) -> Verification:
    """Raise `Mismatch` unless the converted model computes what MXNet does."""
    random = np.random.RandomState(0)
    graph = parse_graph(next(iter(converted.export.graphs.values())), converted.export.origin)
    example = [
        _example(graph, *pair, random) for pair in zip(converted.inputs, inputs, strict=True)
    ]
    has_real_values = any(isinstance(each, np.ndarray) for each in inputs)
    try:
        report = _compare(converted, example)
    except ConversionError as error:
        if "more than 1 value per channel" not in str(error) or any(len(x) > 1 for x in example):
            raise
        # Unlike MXNet's, PyTorch's BatchNorm refuses to train on one value.
        report = verify(converted, [(2, *x.shape[1:]) for x in example])
        if has_real_values:
            report.notes.append("Random inputs stood in for yours: BatchNorm needs two samples.")
        return report
    if report.met_nan and not has_real_values:  # It may take a root or a logarithm.
        return _compare(converted, [abs(x) for x in example])
    return report


def _example(
    graph: Graph, name: str, given: ExampleInput, random: np.random.RandomState
) -> NDArray[Any]:
    layers = first_layers(graph, name)
    counts = [layer.attributes["input_dim"] for layer in layers if layer.op == "Embedding"]
    if isinstance(given, np.ndarray):
        if given.dtype.kind not in "biuf" or not given.ndim or not given.size:
            raise ConversionError(f"An input must be an array of numbers, not {given!r:.40}.")
    elif not 0 < math.prod(given) < 2**28:
        raise ConversionError(
            f"Give a small input with no length of 0, not {shapes_text([given])}."
        )
    elif counts:
        given = random.randint(0, int(counts[0].removesuffix("L")), given)
    else:
        given = random.standard_normal(given)
    return np.array(given, np.int64 if counts else np.float32)


def _compare(converted: ConvertedModel, example: Sequence[NDArray[Any]]) -> Verification:
    try:
        return _Comparison(converted, example, "float64").run()
    except _CannotRun:
        return _Comparison(converted, example, "float32").run()


class _Comparison:
    def __init__(
        self, converted: ConvertedModel, example: Sequence[NDArray[Any]], float_type: str
    ) -> None:
        self._converted, self._float_type = converted, float_type
        self._example = dict(zip(converted.inputs, example, strict=True))
        self._recording = {f"input/{n}": torch.tensor(x) for n, x in enumerate(example)}
        self._report = Verification(float_type, [x.shape for x in example], self._recording)
        self._random = torch.Generator().manual_seed(0)
        self._graph_names = {
            places[0]: weight for weight, places in converted.source.places.items()
        }

    def run(self) -> Verification:
        for mode, weights in _CASES:
            case = {
                "name": f"{mode}, {weights} weights",
                "training": mode == "train",
                "weights": weights,
                "float_type": self._float_type,
                "limits": dict(_LIMITS[self._float_type]),
            }
            self._check(case, mode)
            if weights == "own":
                self._change_weights()
        return self._report

    def _change_weights(self) -> None:
        changed = perturbation.perturbed_weights(self._converted, self._random)
        self._recording |= {f"changed/{place}": values for place, values in changed.items()}
        # With statistics that fit the example, its signal neither dies out nor saturates.
        case = {"name": "", "training": True, "weights": "changed", "float_type": self._float_type}
        model = checking.prepared(self._converted.model, self._recording, case)
        if norms := perturbation.batch_norms(model).values():
            for layer in norms:
                layer.momentum = 1.0
            self._run_torch(model, case)
            statistics = perturbation.statistics_of(model)
            self._recording |= {f"changed/{place}": values for place, values in statistics.items()}

    def _run_torch(self, model: nn.Module, case: dict[str, Any]) -> dict[str, torch.Tensor]:
        try:
            return checking.results(model, self._recording, case)
        except Exception as error:  # A rule of the user's may have written anything.
            raise _CannotRun(
                f"The converted model fails on {shapes_text(self._report.shapes)}: "
                f"{last_line(error)}"
            ) from error

    def _run_mxnet(self, graph: str, values: dict[str, Any], is_training: bool) -> list[Any]:
        try:
            return running.outputs(graph, values, is_training, self._float_type)
        except ConversionError as error:
            raise _CannotRun(str(error)) from error

    def _check(self, case: dict[str, Any], mode: str) -> None:
        export, name = self._converted.export, case["name"]
        graph = export.graphs.get(mode) or next(iter(export.graphs.values()))
        changed = checking.under(f"{case['weights']}/", self._recording)
        values = export.weights | self._example
        values |= {self._graph_names[place]: tensor.numpy() for place, tensor in changed.items()}
        outputs = self._run_mxnet(graph, values, case["training"])
        if any(output is None for output in outputs):
            self._report.notes.append(
                f"Not compared ({name}): outputs that depend on how `topk` orders equal values."
            )
        for n, output in enumerate(outputs):
            self._report.met_nan |= output is not None and bool(np.isnan(output).any())
            if output is not None and output.size and not np.isfinite(output).any():
                outputs[n] = None
                self._report.notes.append(
                    f"Not compared ({name}): output {n}, which is not finite."
                )
        if all(output is None for output in outputs):
            return
        expected = {f"output/{n}": torch.tensor(y) for n, y in enumerate(outputs) if y is not None}
        weighting = [self._weighting(y) for y in outputs] if case["training"] else []
        for n, weights in enumerate(weighting):
            if weights is not None:
                self._recording[f"{name}/weighting/{n}"] = torch.tensor(weights)
        found = self._run_torch(
            checking.prepared(self._converted.model, self._recording, case), case
        )
        self._require(found, expected, case)
        if checking.under("gradient/", found):
            expected |= self._check_gradients(found, case, graph, values, weighting)
        elif case["training"]:
            self._report.notes.append("No gradient was compared: no finite output has one.")
        self._recording |= {f"{name}/{key}": tensor for key, tensor in expected.items()}
        self._report.cases.append(case)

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
        gradients = running.gradients(graph, values, weighting, self._float_type)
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
                if not has_a_faulty_backward(graph):
                    raise
                why = "MXNet's backward pass is not the derivative of its forward pass"
        if self._float_type != "float64" or finite_differences.stops_gradients(
            parse_graph(graph, "")
        ):
            self._report.notes.append(f"{why}, so the gradients were not compared.")
            return {}

        def outputs_for(moved: Values) -> list[Any]:
            return self._run_mxnet(graph, {**values, **moved}, True)

        leaves = {name: values[name] for name in wanted.values()}
        for step in finite_differences.STEPS:
            expected = finite_differences.slopes(outputs_for, leaves, weighting, step)
            if not checking.beyond_limits(checking.errors(found, expected), case):
                break
        self._report.notes.append(
            f"{why}. PyTorch's agrees with central differences of MXNet's outputs."
        )
        return self._require(found, expected, case)

    def _require(
        self, found: checking.Tensors, expected: dict[str, torch.Tensor], case: dict[str, Any]
    ) -> dict[str, torch.Tensor]:
        measured = checking.errors(found, expected)
        if checking.beyond_limits(measured, case):
            case["limits"] = self._limits_above_rounding(found, case)
        if faults := checking.beyond_limits(measured, case):
            raise Mismatch(
                f"The conversion of {self._converted.export.origin} differs from MXNet "
                f"({case['name']}, {self._float_type}): {listing(faults, 3)}."
            )
        for name, error in measured.items():
            kind = name.partition("/")[0]
            self._report.worst[kind] = max(error, self._report.worst.get(kind, 0))
        return expected

    def _limits_above_rounding(
        self, found: checking.Tensors, case: dict[str, Any]
    ) -> dict[str, float]:
        """A deep net may magnify a float32 rounding. See how far one moves the converted model."""
        model = checking.prepared(self._converted.model, self._recording, case)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(
                    1e-7 * parameter * torch.randn(parameter.shape, generator=self._random)
                )
        limits = dict(case["limits"])
        for name, error in checking.errors(self._run_torch(model, case), found).items():
            kind = name.partition("/")[0]
            limits[kind] = max(limits[kind], min(30 * error, _WIDEST_LIMITS[kind]))
        return limits
