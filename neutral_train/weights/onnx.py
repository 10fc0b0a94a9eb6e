"""A model as an ONNX file."""

from pathlib import Path
from typing import Any

from neutral_train.backend.registry import get_backend
from neutral_train.utils.files import StrPath, atomic_write, writing
from neutral_train.utils.imports import require

OPSET = 18


def export_onnx(model: Any, example: Any, path: StrPath) -> None:
    """Write the model in evaluation mode as an ONNX file, and check that in ONNX Runtime.

    The first axis of each input is free, and the others keep the example's lengths. A Gluon model
    goes through the converter. It needs the `onnx` extra.

    Args:
        model: A `torch.nn.Module` or a Gluon block. It is left as it was.
        example: One batch of inputs: an array, a tuple of the arguments, or a dict that names them.
        path: Where to write. Inputs and outputs that no dict names are "input" and "output", or
            "input_0", "input_1" and so on.

    Raises:
        ConversionError: The model cannot be exported, or ONNX Runtime gives other results on the
            example or on a batch of another size. Nothing is written.

    Example:
        >>> export_onnx(model, np.zeros((1, 3, 224, 224)), "model.onnx")  # doctest: +SKIP
    """
    save_onnx(to_onnx(model, example), Path(path).expanduser())


def to_onnx(model: Any, example: Any) -> Any:
    """Return the checked `onnx.ModelProto`."""
    get_backend("torch")  # Says how to install it.
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "onnx", "Exporting to ONNX")
    # By name, as it builds on layers above this one.
    exporter = require("neutral_train_convert.onnx_export", "onnx", "Exporting to ONNX")
    return exporter.export(model, example, OPSET)


def save_onnx(proto: Any, path: Path) -> None:
    with writing(path), atomic_write(path) as partial:
        partial.write_bytes(proto.SerializeToString())
