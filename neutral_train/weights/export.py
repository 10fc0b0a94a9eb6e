"""Writes a model's weights to a file that a framework reads by itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from neutral_train.backend.contracts import Arrays
from neutral_train.backend.registry import backend_of_model, frameworks, get_backend
from neutral_train.errors import CheckpointError, UsageError
from neutral_train.utils.files import StrPath, atomic_write
from neutral_train.weights.safetensors_file import write_safetensors


def export_weights(model: Any, path: StrPath) -> None:
    """Write a model's weights and buffers to a file that a framework reads by itself.

    bfloat16 stays as it is, except on its way to the other framework's format. A tied weight is
    stored once, except in .params, which cannot share.

    Args:
        model: A model of either framework.
        path: The file. Its suffix chooses the format: .safetensors, PyTorch's .pth or .pt, or
            MXNet's .params. A framework's own format needs that framework installed, and gets its
            names for the normalisation layers' parameters.

    Raises:
        UsageError: The suffix is none of those, or the model has no weights yet.
        CheckpointError: The file cannot be written.

    Example:
        model = nn.Linear(4, 2)
        nt.export_weights(model, "model.pth")
        model.load_state_dict(torch.load("model.pth"))
    """
    target, own = Path(path), backend_of_model(model)
    wrapped = own.model(model)
    if wrapped.is_sharded:
        raise UsageError(
            "No rank holds the whole of a sharded model. Save a checkpoint, load it into a plain "
            "model with nt.load_weights, and export that."
        )
    if not (state := wrapped.state()):
        raise UsageError("The model has no weights yet. Initialise it and call it once.")
    writers = {s: name for name, each in frameworks().items() for s in each.weights_suffixes}
    if target.suffix not in (".safetensors", *writers):
        suffixes = ", ".join([".safetensors", *writers])
        raise UsageError(
            f"The name of an export must end in one of {suffixes}, not {target.name!r}."
        )
    arrays = {name: array for name, array in state.items() if own.arrays.is_array(array)}
    try:
        with atomic_write(target) as partial:
            if target.suffix not in writers:
                write_safetensors(arrays, partial)
            elif (writer := get_backend(writers[target.suffix])) is own:
                cpu = own.arrays.resolve_device("cpu")
                on_host = _each_once(lambda array: own.arrays.move(array, cpu), state, own.arrays)
                own.save_weights(on_host, partial)
            else:
                norms = [p for n, p in wrapped.parameters().items() if p.is_norm and n in state]
                of_norms = {id(own.arrays.array_of(p.native)) for p in norms}
                cpu = writer.arrays.resolve_device("cpu")
                theirs = _each_once(
                    lambda array: writer.arrays.from_numpy(own.arrays.to_numpy(array), cpu),
                    arrays,
                    own.arrays,
                )
                converted = {
                    new_name: theirs[name]
                    for name, array in arrays.items()
                    if (new_name := writer.native_name(name, id(array) in of_norms))
                }
                writer.save_weights(converted, partial)
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error}.") from error


def _each_once(
    convert: Callable[[Any], Any], state: dict[str, Any], arrays: Arrays
) -> dict[str, Any]:
    """Convert the arrays in `state`, so that tied ones stay tied."""
    keys = {name: arrays.identity(each) for name, each in state.items() if arrays.is_array(each)}
    distinct = {key: state[name] for name, key in keys.items()}
    converted = {key: convert(array) for key, array in distinct.items()}
    return state | {name: converted[key] for name, key in keys.items()}
