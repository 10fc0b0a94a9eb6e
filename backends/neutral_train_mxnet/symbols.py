"""Shapes without values, through MXNet's symbols."""

from collections.abc import Mapping, Sequence

import numpy as np
from mxnet import sym

from neutral_train.backend.contracts import Abstraction, Form, Shape
from neutral_train_mxnet.blocks import Parameter


class Symbols(Abstraction):
    def __init__(self, inputs: Sequence[Form], parameters: Mapping[str, Parameter]) -> None:
        self.inputs = [sym.var(f"input {n}", shape=form.shape) for n, form in enumerate(inputs)]
        self._names = {parameter.name: name for name, parameter in parameters.items()}
        self._settled: dict[str, Shape] = {}
        # Inferring types fails where inferring shapes does not, so the model's type is assumed.
        types = (np.dtype(parameter.dtype or "float32").name for parameter in parameters.values())
        self._dtype = next(types, "float32")

    def forms(self, value: object) -> list[Form]:
        if not isinstance(value, sym.Symbol):
            return []
        symbol: sym.Symbol = value
        of_arguments, shapes, _ = symbol.infer_shape_partial()
        if not all(shapes) or any(0 in shape for shape in shapes):
            raise NotImplementedError("MXNet cannot infer this shape.")
        for own_name, shape in zip(symbol.list_arguments(), of_arguments, strict=True):
            if own_name in self._names:
                self._settled[self._names[own_name]] = shape
        return [Form(shape, self._dtype) for shape in shapes]

    def parameter_shapes(self) -> dict[str, Shape]:
        return self._settled
