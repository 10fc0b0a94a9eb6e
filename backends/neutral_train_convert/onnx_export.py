"""Either framework's model as ONNX, through PyTorch's exporter."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray

from neutral_train.backend.registry import backend_of_model, wrap_model
from neutral_train.engine.placement import Placement
from neutral_train.engine.prediction import predict
from neutral_train.errors import ConversionError, UsageError
from neutral_train.utils.checks import type_name
from neutral_train.utils.nested import leaves

_MOST_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the graph.
_TOLERANCE = (
    1e-3  # Of an output's largest value. Rounding stays below, and a wrong graph far above.
)

Arrays = list[NDArray[Any]]


class _Flat(torch.nn.Module):
    """Takes and returns plain tensors, which is all that ONNX knows."""

    def __init__(self, model: torch.nn.Module, keywords: Sequence[str]) -> None:
        super().__init__()
        self.model, self.keywords, self.training = model, keywords, False

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        # One argument, as PyTorch 2.9 cannot export several arrays under `*inputs`.
        by_name = dict(zip(self.keywords, inputs, strict=False))
        output = self.model(**by_name) if by_name else self.model(*inputs)
        return tuple(each for each in leaves(output) if isinstance(each, torch.Tensor))


def export(model: Any, example: Any, opset: int) -> Any:
    backend, wrapped = backend_of_model(model), wrap_model(model)
    keywords = list(example) if isinstance(example, Mapping) else []
    given = [example[key] for key in keywords] or (example if type(example) is tuple else [example])
    placed = Placement.for_model(backend.arrays, wrapped)(list(given))
    for each in placed:
        if not backend.arrays.is_array(each) or not each.shape or not each.shape[0]:
            raise UsageError(
                "The example must be an array with a batch axis, or a tuple or a dict of such "
                f"arrays, but it holds {type_name(each)}."
            )
    inputs = [backend.arrays.to_numpy(each) for each in placed]

    def outputs_for(arrays: Arrays) -> Any:
        if keywords:
            return predict(model, dict(zip(keywords, arrays, strict=True)), unpack_batch_dict=True)
        return predict(model, tuple(arrays) if len(arrays) > 1 else arrays[0])

    # The exporter takes a batch of one for a constant.
    batches = [inputs, *(_resized(inputs, count) for count in (len(inputs[0]) + 1, 1))]
    expected = [outputs_for(each) for each in batches]
    names = keywords or _numbered("input", len(inputs)), _output_names(expected[0])
    if isinstance(model, torch.nn.Module):
        with wrapped.evaluating():
            module = _Flat(wrapped.unwrapped, keywords)
            proto = _exported(module, batches[1], placed[0].device, *names, opset)
    else:
        module = _Flat(_converted(model, inputs, keywords), [])
        proto = _exported(module, batches[1], torch.device("cpu"), *names, opset)
    _check(proto, [dict(zip(names[0], each, strict=True)) for each in batches], expected)
    return proto


def _resized(inputs: Arrays, count: int) -> Arrays:
    return [each.take(range(count), axis=0, mode="wrap") for each in inputs]


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{n}" for n in range(count)]


def _arrays_in(output: Any) -> Arrays:
    return [each for each in leaves(output) if isinstance(each, np.ndarray)]


def _output_names(output: Any) -> list[str]:
    count, items = len(_arrays_in(output)), output.items() if isinstance(output, Mapping) else ()
    names = [str(key) for key, value in items if isinstance(value, np.ndarray)]
    return names if len(names) == count else _numbered("output", count)


def _converted(block: Any, inputs: Arrays, keywords: Sequence[str]) -> torch.nn.Module:
    """It is not verified here, as `_check` holds the final file to the block."""
    if backend_of_model(block).name != "mxnet" or keywords:
        raise UsageError("Only PyTorch and Gluon models export, and Gluon takes no dict of inputs.")
    from neutral_train_convert.building import convert
    from neutral_train_convert.mxnet_graphs import tracing

    graphs, _ = tracing.export(block, type(block).__name__, [each.shape for each in inputs])
    return convert(graphs).model.eval()


def _exported(
    module: _Flat,
    example: Arrays,
    device: torch.device,
    input_names: Sequence[str],
    output_names: Sequence[str],
    opset: int,
) -> Any:
    if sum(each.nbytes for each in {*module.parameters(), *module.buffers()}) > _MOST_BYTES:
        raise ConversionError("One ONNX file holds at most 2 GB. Use torch.onnx.export instead.")
    try:
        with _quiet():
            program = torch.onnx.export(
                module,
                (tuple(torch.from_numpy(each).to(device) for each in example),),
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=(tuple({0: "batch"} for _ in example),),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConversionError(
            f"PyTorch's exporter cannot follow {type(module.model).__name__}: {cause} Its forward "
            "pass must not branch on an array's values or on the batch's size."
        ) from error
    assert program is not None
    proto = program.model_proto
    for part in (proto.graph, *proto.functions):
        _drop_tracebacks(part)
    return proto


def _drop_tracebacks(graph: Any) -> None:
    """They hold this machine's paths."""
    del graph.metadata_props[:]
    for node in graph.node:
        del node.metadata_props[:]
        for attribute in node.attribute:
            for inner in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else ())):
                _drop_tracebacks(inner)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals. Whether it worked is checked afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _check(
    proto: Any, feeds: Sequence[Mapping[str, NDArray[Any]]], expected: Sequence[Any]
) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        used = [each.name for each in session.get_inputs()]
        results = [session.run(None, {name: feed[name] for name in used}) for feed in feeds]
    except Exception as error:  # Its errors share no base.
        raise ConversionError(
            f"ONNX Runtime cannot run the exported model on batches of several sizes: {error} It "
            "has few operators for other types than float32."
        ) from error
    for feed, found, wanted in zip(feeds, results, map(_arrays_in, expected), strict=True):
        for info, ours, theirs in zip(session.get_outputs(), found, wanted, strict=True):
            if not _agrees(ours, theirs):
                raise ConversionError(
                    f"ONNX Runtime gives another {info.name!r} than the model, on a batch of "
                    f"{len(next(iter(feed.values())))}. The forward pass may draw random numbers "
                    "in evaluation, keep state, or depend on the batch's size."
                )


def _agrees(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    share = 10 * _TOLERANCE if theirs.dtype == np.float16 else _TOLERANCE
    if theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    allowed = share * np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-3)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, allowed, equal_nan=True)
