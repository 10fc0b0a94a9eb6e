"""Converts, and verifies the result wherever that is possible."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.registry import get_backend
from neutral_train.errors import ConversionError, MissingDependencyError
from neutral_train.utils.checks import listing
from neutral_train.utils.text import shapes_text
from neutral_train_convert.export import Export, GraphRunner
from neutral_train_convert.graph import Graph, parse_graph
from neutral_train_convert.inputs import first_layers
from neutral_train_convert.port import Port, convert
from neutral_train_convert.translate import translate
from neutral_train_convert.verification import Proof, verify


class Outcome(NamedTuple):
    port: Port
    proof: Proof | None
    verdict: str

    @property
    def notes(self) -> list[str]:
        return [*self.port.notes, *(self.proof.notes if self.proof else ())]


def convert_and_verify(export: Export, inputs: Sequence[Any], verifies: bool = True) -> Outcome:
    """`inputs` holds a shape or an array for each input, or nothing."""
    if inputs:
        export.ranks = _ranks(export, inputs)
    port = convert(export)
    if not verifies:
        return Outcome(port, None, "Not verified, as asked.")
    try:
        runner: GraphRunner = get_backend("mxnet")._graph_runner()
    except MissingDependencyError as error:
        return Outcome(port, None, f"Not verified against MXNet. {error}")
    inputs = inputs or runner.guess_shapes(export, port.inputs) or ()
    if not inputs:
        fix = "To verify, and get a test, convert again with the shape, such as `2x1x8x8 --force`."
        return Outcome(port, None, f"Not verified: no usual input shape fits the graph. {fix}")
    proof = _proof(port, runner, inputs)
    if not proof.worst:
        reason = "MXNet gives no output to compare on this input. Give a real one, as a .npy file."
        return Outcome(port, None, f"Not verified: {reason}")
    return Outcome(port, proof, str(proof))


def _ranks(export: Export, inputs: Sequence[Any]) -> dict[str, int]:
    names = export.inputs or list(translate(export).inputs)
    if len(inputs) != len(names):
        raise ConversionError(
            f"{export.origin} takes {len(names)} inputs ({listing(names)}), but "
            f"{len(inputs)} shapes were given."
        )
    ranks = (each.ndim if isinstance(each, np.ndarray) else len(each) for each in inputs)
    return dict(zip(names, ranks, strict=True))


def _proof(port: Port, runner: GraphRunner, inputs: Sequence[Any]) -> Proof:
    random = np.random.RandomState(0)
    graph = parse_graph(next(iter(port.export.graphs.values())), port.export.origin)
    example = [_example(graph, *pair, random) for pair in zip(port.inputs, inputs, strict=True)]
    try:
        proof = verify(port, runner, example)
    except ConversionError as error:
        if "more than 1 value per channel" not in str(error) or any(len(x) > 1 for x in example):
            raise
        # Unlike MXNet's, PyTorch's BatchNorm refuses to train on one value.
        proof = _proof(port, runner, [(2, *x.shape[1:]) for x in example])
        if any(isinstance(each, np.ndarray) for each in inputs):
            proof.notes.append("Random inputs stood in for yours: BatchNorm needs two samples.")
        return proof
    if proof.met_nan and not any(isinstance(each, np.ndarray) for each in inputs):
        return verify(port, runner, [abs(x) for x in example])  # It may take a root or a logarithm.
    return proof


def _example(graph: Graph, name: str, given: Any, random: np.random.RandomState) -> NDArray[Any]:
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
