"""Converts, and verifies the result wherever that is possible."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neutral_train._checks import listing
from neutral_train.backend._graphs import Export, GraphRunner
from neutral_train.backend.registry import get_backend
from neutral_train.errors import ConversionError, MissingDependencyError
from neutral_train_torch.convert._graph import parse_graph
from neutral_train_torch.convert._inputs import first_layers
from neutral_train_torch.convert._port import Port, convert
from neutral_train_torch.convert._verification import Proof, verify


class Outcome(NamedTuple):
    port: Port
    proof: Proof | None
    verdict: str

    @property
    def notes(self) -> list[str]:
        return [*self.port.notes, *(self.proof.notes if self.proof else ())]


def convert_and_verify(export: Export, inputs: Sequence[Any], verifies: bool = True) -> Outcome:
    """`inputs` holds a shape or an array for each input, or nothing."""
    port = convert(export)
    if inputs and len(inputs) != len(port.inputs):
        raise ConversionError(
            f"{export.origin} takes {len(port.inputs)} inputs ({listing(port.inputs)}), but "
            f"{len(inputs)} shapes were given."
        )
    shapes = [np.shape(each) if isinstance(each, np.ndarray) else tuple(each) for each in inputs]
    ranks = {name: len(shape) for name, shape in zip(port.inputs, shapes, strict=False)}
    if ranks != export.ranks and ranks:
        export.ranks = ranks
        port = convert(export)
    if not verifies:
        return Outcome(port, None, "Not verified, as asked.")
    try:
        runner: GraphRunner = get_backend("mxnet")._graph_runner()
    except MissingDependencyError as error:
        return Outcome(port, None, f"Not verified against MXNet. {error}")
    inputs = inputs or runner.guess_shapes(export, port.inputs) or ()
    if not inputs:
        return Outcome(port, None, "Not verified: no usual input shape fits the graph. Give one.")
    random = np.random.RandomState(0)
    example = [
        _example(export, name, each, random) for name, each in zip(port.inputs, inputs, strict=True)
    ]
    proof = verify(port, runner, example)
    return Outcome(port, proof, str(proof))


def _example(export: Export, name: str, given: Any, random: np.random.RandomState) -> NDArray[Any]:
    layers = first_layers(parse_graph(next(iter(export.graphs.values())), export.origin), name)
    counts = [int(layer.attributes["input_dim"]) for layer in layers if layer.op == "Embedding"]
    if not isinstance(given, np.ndarray):
        given = random.randint(0, counts[0], given) if counts else random.standard_normal(given)
    return np.array(given, np.int64 if counts else np.float32)
