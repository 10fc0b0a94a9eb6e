"""Builds an ONNX graph around a model, for what comes before and after it."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from neutral_train.utils.imports import require
from neutral_train.weights.onnx import OPSET, save_onnx, to_onnx


class OnnxGraph:
    """Each ONNX operator of opset 18 is a method, such as `graph.Softmax(logits, axis=1)`.

    It returns the name of its result, or with `outputs=N` a list of them. An argument is such a
    name, None for one that is left out, or a constant: an int is an int64, and a float a float32.
    """

    def __init__(self) -> None:
        self._onnx = require("onnx", "onnx", "Exporting to ONNX")
        self._numbers = count()
        graph = self._onnx.helper.make_graph([], "neutral_train", [], [])
        opsets = [self._onnx.helper.make_opsetid("", OPSET)]
        self._model = self._onnx.helper.make_model_gen_version(graph, opset_imports=opsets)

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self._node, operator)

    def _node(self, operator: str, *arguments: Any, outputs: int = 0, **attributes: Any) -> Any:
        names = [f"{operator}_{next(self._numbers)}" for _ in range(outputs or 1)]
        inputs = ["" if each is None else self._name_of(each) for each in arguments]
        node = self._onnx.helper.make_node(operator, inputs, names, **attributes)
        self._model.graph.node.append(node)
        return names if outputs else names[0]

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array, name = np.asarray(value), f"constant_{next(self._numbers)}"
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        self._model.graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _type(self, dtype: DTypeLike) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def cast(self, value: str, dtype: DTypeLike) -> str:
        """Return `value` in NumPy's `dtype`."""
        return str(self.Cast(value, to=self._type(dtype)))

    def images(self, channels: int = 3) -> str:
        """Add the input "images": uint8 of (batch, height, width, `channels`), in any size."""
        shape = ["batch", "height", "width", channels]
        info = self._onnx.helper.make_tensor_value_info("images", self._type(np.uint8), shape)
        self._model.graph.input.append(info)
        return "images"

    def resized(self, images: str, size: Any) -> str:
        """Return `images` as floats of (batch, channels, *`size`), by Pillow's bilinear filter."""
        planes = self.cast(self.Transpose(images, perm=[0, 3, 1, 2]), np.float32)
        sizes = self.Concat(self.Shape(planes, end=2), size, axis=0)
        like_pillow = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
        return str(self.Resize(planes, None, None, sizes, **like_pillow))

    def network(self, model: Any, batch: str, shape: Sequence[int]) -> list[str]:
        """Run `model` on `batch`, whose samples have `shape`. Return the outputs' names."""
        example = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
        exported = self._onnx.compose.add_prefix(to_onnx(model, example), "network/")
        self._connect(batch, exported.graph.input[0].name)
        self._model.graph.node.extend(exported.graph.node)
        self._model.graph.initializer.extend(exported.graph.initializer)
        self._model.functions.extend(exported.functions)
        self._model.opset_import.extend(each for each in exported.opset_import if each.domain)
        self._model.ir_version = max(self._model.ir_version, exported.ir_version)
        return [each.name for each in exported.graph.output]

    def output(self, name: str, value: str, dtype: DTypeLike, shape: Sequence[int | str]) -> None:
        """Give `value` out under `name`, with its `dtype` and `shape`. A word is a free length."""
        self._connect(value, name)
        info = self._onnx.helper.make_tensor_value_info(name, self._type(dtype), shape)
        self._model.graph.output.append(info)

    def _connect(self, source: str, target: str) -> None:
        self._model.graph.node.append(self._onnx.helper.make_node("Identity", [source], [target]))

    def save(self, path: Path, metadata: Mapping[str, Any]) -> list[str]:
        """Write the file to `path`, with each of `metadata` as JSON. Return the outputs' names."""
        texts = {key: json.dumps(value) for key, value in metadata.items()}
        self._onnx.helper.set_model_props(self._model, texts)
        self._onnx.checker.check_model(self._model, full_check=True)
        save_onnx(self._model, path)
        return [each.name for each in self._model.graph.output]
