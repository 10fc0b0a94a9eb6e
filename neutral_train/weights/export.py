"""Writes a model's weights to a file that a framework reads by itself."""

from pathlib import Path
from typing import Any

from neutral_train.backend.registry import backend_of_model, frameworks, get_backend
from neutral_train.errors import CheckpointError, UsageError
from neutral_train.storage import nested_state
from neutral_train.utils.files import StrPath, atomic_write


def export_weights(model: Any, path: StrPath) -> None:
    """Write a model's weights and buffers to a file that a framework reads by itself.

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
                _save_safetensors(arrays, partial)
            elif (writer := get_backend(writers[target.suffix])) is own:
                own.save_weights(state, partial)
            else:
                norms = [p for n, p in wrapped.parameters().items() if p.is_norm and n in state]
                of_norms = {id(own.arrays.array_of(p.native)) for p in norms}
                cpu = writer.arrays.resolve_device("cpu")
                converted = {
                    new_name: writer.arrays.from_numpy(own.arrays.to_numpy(array), cpu)
                    for name, array in arrays.items()
                    if (new_name := writer.native_name(name, id(array) in of_norms))
                }
                writer.save_weights(converted, partial)
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error}.") from error


def _save_safetensors(arrays: dict[str, Any], path: Path) -> None:
    from safetensors.numpy import save_file

    save_file(nested_state.split(arrays)[1], path)
