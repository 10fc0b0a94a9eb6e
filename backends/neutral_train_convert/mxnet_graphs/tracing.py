"""Traces a live block in both modes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mxnet import autograd, gluon, sym

from neutral_train.errors import ConversionError
from neutral_train.utils.text import last_line, shapes_text
from neutral_train_convert.export import Export, Shape
from neutral_train_convert.mxnet_graphs.numpy_tracing import taking_symbols
from neutral_train_convert.mxnet_graphs.shapes import guess_shapes, inferred
from neutral_train_mxnet.blocks import Block, Parameter, all_parameters
from neutral_train_mxnet.numpy_mode import classic, in_users_mode


def export(model: Block, origin: str, shapes: Sequence[Shape]) -> tuple[Export, list[Shape]]:
    """Trace a live block. Return the input shapes too, which are guessed if none is given."""
    inputs = ["data"] if len(shapes) < 2 else [f"data{n}" for n in range(len(shapes))]
    result = trace(model, origin, inputs)
    parameters: dict[str, Parameter] = {}
    names = defaultdict(list)
    for name, parameter in all_parameters(model).items():
        if id(parameters.setdefault(parameter.name, parameter)) != id(parameter):
            raise ConversionError(
                f"Two parameters of {origin} are named {parameter.name!r}, so its graph cannot "
                "tell them apart. Give their blocks different prefixes."
            )
        names[parameter.name].append(name)
    _read_weights(parameters, result)
    shapes = list(shapes) or guess_shapes(result, inputs) or []
    if len(result.weights) < len(parameters):
        _materialise(parameters, result, shapes)
        _read_weights(parameters, result)
    result.ranks = {name: len(shape) for name, shape in zip(inputs, shapes, strict=False)}
    result.known_as, result.block = dict(names), model
    for name, parameter in parameters.items():
        if isinstance(parameter, gluon.Constant):
            result.constants.add(name)
        elif parameter.grad_req == "null":
            result.frozen.add(name)
        result.note_factor(name, "lr_mult", parameter.lr_mult)
        result.note_factor(name, "wd_mult", parameter.wd_mult)
    return result, shapes


def trace(model: Block, origin: str, inputs: list[str]) -> Export:
    """Return the graphs alone, without weights."""
    result = Export(origin, {}, {}, inputs)

    def attempt(mode: str, is_recording: bool) -> Exception | None:
        outputs: list[sym.Symbol] = []
        scope = autograd.record if is_recording else autograd.pause
        try:
            with scope(train_mode=mode == "train"), taking_symbols():
                output = model(*(in_users_mode(sym.var(name)) for name in result.inputs))
            result.structures[mode] = _numbered(output, outputs)
            result.graphs[mode] = sym.Group(outputs).tojson()
        except Exception as error:  # The user's code may raise anything.
            return error
        return None

    # While recording, YOLO takes its targets too and returns its losses.
    failure = attempt("train", True)
    if failure and not (failure := attempt("train", False)):
        result.notes.append(
            "The block needs more inputs while autograd records. The training branch is the one "
            "that it takes under autograd.train_mode()."
        )
    for mode, error in (("training", failure), ("evaluation", attempt("eval", False))):
        if error is not None:
            raise ConversionError(
                f"{result.origin} cannot be traced in {mode} from {len(result.inputs)} input(s): "
                f"{last_line(error) or type(error).__name__}. Give a shape for each input, of a "
                "block that can be hybridized."
            ) from error
    return result


def _numbered(output: Any, found: list[sym.Symbol]) -> Any:
    if output is None:
        return -1
    if isinstance(output, (list, tuple)):
        return [_numbered(each, found) for each in output]
    if not isinstance(output, sym.Symbol):
        raise TypeError(f"it returns a {type(output).__name__}")
    if len(output.list_outputs()) > 1:
        return _numbered(list(output), found)
    found.append(output.as_nd_ndarray())
    return len(found) - 1


def _read_weights(parameters: dict[str, Parameter], result: Export) -> None:
    for name, parameter in parameters.items():
        if parameter._data is not None and name not in result.weights:
            result.weights[name] = classic(parameter._reduce()).tostype("default").asnumpy()


def _materialise(parameters: dict[str, Parameter], result: Export, shapes: Sequence[Shape]) -> None:
    """Give a shape and a value to each parameter of the graphs that has none yet."""
    given = dict(zip(result.inputs, shapes, strict=False))
    for graph in result.graphs.values():
        known = inferred(sym.load_json(graph), given, result.weights) if given else None
        if known is None:
            tried = f"{shapes_text(shapes)} does not fit" if given else "no usual input fits"
            raise ConversionError(
                f"Some layers of {result.origin} get their sizes from its input, and {tried} it. "
                "Give the input's shape, such as 2x3x224x224."
            )
        for name, parameter in parameters.items():
            if name in known and parameter._data is None:
                parameter.shape = known[name]
                if not parameter._deferred_init:
                    parameter.initialize()
                parameter._finish_deferred_init()
