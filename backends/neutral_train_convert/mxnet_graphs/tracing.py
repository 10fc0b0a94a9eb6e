"""Traces a live block in both modes."""

import inspect
import traceback
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mxnet import autograd, gluon, sym

from neutral_train.errors import ConversionError
from neutral_train.utils.checks import listing
from neutral_train.utils.text import last_line, shapes_text
from neutral_train_convert.export import Export, Shape
from neutral_train_convert.mxnet_graphs.autograd_scopes import with_norms_of
from neutral_train_convert.mxnet_graphs.numpy_tracing import taking_symbols
from neutral_train_convert.mxnet_graphs.shapes import guess_shapes, inferred
from neutral_train_convert.mxnet_graphs.watching import watching
from neutral_train_mxnet.blocks import Block, Parameter, all_parameters
from neutral_train_mxnet.numpy_mode import classic, in_users_mode

_MOST_INPUTS = 16  # Tried on a block that takes *args.


def export(model: Block, origin: str, shapes: Sequence[Shape]) -> tuple[Export, list[Shape]]:
    """Trace a live block. Return the input shapes too, which are guessed if none is given."""
    result = trace(model, origin, len(shapes))
    inputs = result.inputs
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


def trace(model: Block, origin: str, count: int = 0) -> Export:
    """Return the graphs alone, from `count` inputs or else from the fewest that the block takes."""
    names, errors = _argument_names(model), []
    for n in range(count or 1, max(count, len(names), 1) + 1):
        try:
            result = _trace(model, origin, _input_names(model, names, n))
        except ConversionError as error:
            errors.append(error)
            continue
        if count and n > count:
            raise ConversionError(
                f"{origin} takes {n} inputs ({', '.join(result.inputs)}), but got a shape for "
                f"{count}. Give one for each, such as 1x5x4 for an image's true boxes."
            )
        return result
    raise errors[0]


def _argument_names(model: Block) -> list[str]:
    """Name each input that the block may take. One of *args has an empty name."""
    if isinstance(model, gluon.SymbolBlock):
        return [each.name for each in model._cached_graph[0]]
    if isinstance(model, gluon.HybridBlock):
        _, *arguments = inspect.signature(model.hybrid_forward).parameters.values()
    else:
        arguments = list(inspect.signature(model.forward).parameters.values())
    names = [
        each.name
        for each in arguments
        if each.kind < each.VAR_POSITIONAL and each.name not in model._reg_params
    ]
    return names + [""] * _MOST_INPUTS * any(each.kind == each.VAR_POSITIONAL for each in arguments)


def _input_names(model: Block, arguments: list[str], count: int) -> list[str]:
    """The block's own names where they say something, as `label` does. Else those of an export."""
    if count == 1:
        return ["data"]
    taken = {*model.collect_params(), *(f"data{n}" for n in range(count))}
    names = (arguments + [""] * count)[:count]
    return [name if name[1:] and name not in taken else f"data{n}" for n, name in enumerate(names)]


def _trace(model: Block, origin: str, inputs: list[str]) -> Export:
    result = Export(origin, {}, {}, inputs)

    def attempt(mode: str, is_recording: bool, names: list[str]) -> Exception | None:
        outputs: list[sym.Symbol] = []
        scope = autograd.record if is_recording else autograd.pause
        try:
            with (
                scope(train_mode=mode == "train"),
                taking_symbols(),
                watching(model, result.origins) as watcher,
            ):
                output = model(*(in_users_mode(sym.var(name)) for name in names))
            result.structures[mode] = _numbered(output, outputs)
            result.graphs[mode] = watcher.unmarked(sym.Group(outputs).tojson())
        except Exception as error:  # The user's code may raise anything.
            return error
        return None

    def require(mode: str, error: Exception | None) -> None:
        if error is not None:
            raise ConversionError(
                f"{origin} cannot be traced in {mode} from {len(inputs)} input(s): "
                f"{last_line(error) or type(error).__name__}. It needs each of its inputs, "
                "and code that can be hybridized."
            ) from error

    # While recording, YOLO takes its targets too and returns its losses.
    failure = attempt("train", True, inputs)
    if failure and not attempt("train", False, inputs) and _uses_all(result, "train"):
        failure = None
        result.notes.append(
            "The block needs more inputs while autograd records. The training branch is the one "
            "that it takes under autograd.train_mode(). For the other, give a shape for each input."
        )
    require("training", failure)
    count, failure = len(inputs), attempt("eval", False, inputs)
    while failure and count > 1 and _is_a_refusal(failure):
        count -= 1
        failure = attempt("eval", False, inputs[:count])
    require("evaluation", failure)
    result.graphs["eval"] = with_norms_of(result.graphs["train"], result.graphs["eval"])
    if count < len(inputs):
        result.notes.append(f"Only training takes {listing(inputs[count:])}.")
    return result


def _uses_all(result: Export, mode: str) -> bool:
    return set(result.inputs) <= set(sym.load_json(result.graphs[mode]).list_inputs())


def _is_a_refusal(error: Exception) -> bool:
    """Whether the block itself rejects an input. One that merely fails on a symbol needs it."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_mxnets = frame.f_globals["__name__"].startswith("mxnet.")
    return line.startswith(("raise", "assert")) and not is_mxnets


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
            wanted = "the input's shape"
            if len(result.inputs) > 1:
                wanted = f"a shape for each of {', '.join(result.inputs)}"
            raise ConversionError(
                f"Some layers of {result.origin} get their sizes from its input, and {tried} it. "
                f"Give {wanted}, such as 2x3x224x224."
            )
        for name, parameter in parameters.items():
            if name in known and parameter._data is None:
                parameter.shape = known[name]
                if not parameter._deferred_init:
                    parameter.initialize()
                parameter._finish_deferred_init()
