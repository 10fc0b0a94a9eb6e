"""Traces shapes through a model, without computing where the framework allows."""

import logging
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Form, Shape
from neutral_train.debug.devices import device_mismatch, is_about_devices
from neutral_train.debug.model_probe import ModelProbe
from neutral_train.debug.shape_errors import explain_failure, is_about_shapes, shapes_and_dtypes
from neutral_train.debug.trace import Trace
from neutral_train.engine.model_call import ModelCall
from neutral_train.errors import NeutralTrainError, ShapeError, UsageError
from neutral_train.utils.checks import check_choice, check_int, type_name
from neutral_train.utils.nested import leaves

_log = logging.getLogger("neutral_train")


@dataclass
class ShapeTrace:
    trace: Trace
    outputs: list[Form]
    parameters: dict[str, Shape | None]


def infer_shapes(model: Any, *shapes: Any, mode: str = "eval") -> list[Shape]:
    """Work out a model's output shapes from its input shapes.

    Nothing is computed, unless the model needs values. Then it runs on zeros, with a warning.

    Args:
        model: A model of either framework, or any part of one. It does not change.
        *shapes: For each argument of `forward`, a shape with the batch axis.
        mode: "eval" or "train".

    Returns:
        The shape of each output.

    Raises:
        ShapeError: A layer refuses its input. The message names it.

    Example:
        assert nt.debug.infer_shapes(nn.Conv2d(3, 8, 3), (1, 3, 32, 32)) == [(1, 8, 30, 30)]
    """
    given = [getattr(shape, "shape", shape) for shape in shapes]
    if wrong := [shape for shape in given if not _is_shape(shape)]:
        raise UsageError(f"A shape is a tuple such as (1, 3, 224, 224), not {type_name(wrong[0])}.")
    return [form.shape for form in trace_shapes(ModelProbe(model), given, mode, warns=True).outputs]


def _is_shape(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(
        length is None or isinstance(length, numbers.Integral) for length in value
    )


def trace_shapes(
    probe: ModelProbe, inputs: list[Any], mode: str, warns: bool = False
) -> ShapeTrace:
    training = check_choice("mode", mode, ("eval", "train")) == "train"
    if not inputs or any(isinstance(each, numbers.Integral) for each in inputs[:1]):
        raise UsageError("Give each input as an array or as a shape, such as (1, 3, 224, 224).")
    inputs = [
        Form(tuple(check_int("Each length of a shape", n, 1) for n in each), probe.model.float_type)
        if _is_shape(each)
        else each
        for each in inputs
    ]
    if all(isinstance(each, Form) for each in inputs):
        attempt = _ShapeRun(probe, inputs, training, computes=False)
        try:
            return attempt.run()
        except Exception as error:
            # Only a standard layer is sure to fail in the same way on real arrays.
            if attempt.failed_kind not in (None, "other", "embedding") and is_about_shapes(error):
                raise attempt.explained(error) from error
            if warns:
                _log.warning("The shapes cannot be inferred, so the model runs on zeros.")
    return _compute(probe, inputs, training)


def _compute(probe: ModelProbe, inputs: list[Any], training: bool) -> ShapeTrace:
    attempt = _ShapeRun(probe, inputs, training, computes=True)
    try:
        return attempt.run()
    except NeutralTrainError:
        raise
    except Exception as error:
        floats = [n for n, x in enumerate(inputs) if isinstance(x, Form) and x.dtype != "int64"]
        if attempt.failed_kind == "embedding" and floats:  # A shape does not say "indices".
            inputs[floats[0]] = inputs[floats[0]]._replace(dtype="int64")
            return _compute(probe, inputs, training)
        if is_about_devices(error) and (mismatch := device_mismatch(probe, inputs)):
            raise UsageError(mismatch) from error
        if not is_about_shapes(error):
            raise
        raise attempt.explained(error) from error


class _ShapeRun:
    def __init__(
        self, probe: ModelProbe, inputs: list[Any], training: bool, computes: bool
    ) -> None:
        self._probe, self._inputs, self._training, self._computes = (
            probe,
            inputs,
            training,
            computes,
        )
        self._trace = Trace(shapes_and_dtypes)

    @property
    def failed_kind(self) -> str | None:
        return self._probe.describe(self._trace.failed.path).kind if self._trace.failed else None

    def explained(self, error: Exception) -> ShapeError:
        return ShapeError(explain_failure(self._probe, self._trace, error))

    def run(self) -> ShapeTrace:
        return self._probe.run_on_copies(
            self._with_values if self._computes else self._without_values
        )

    def _with_values(self) -> ShapeTrace:
        probe = self._probe
        inputs = [np.zeros(*each) if isinstance(each, Form) else each for each in self._inputs]
        outputs = shapes_and_dtypes(self._forward(probe.place(inputs)))
        return ShapeTrace(self._trace, outputs, probe.model.state_shapes())

    def _without_values(self) -> ShapeTrace:
        probe = self._probe
        with probe.inspector.abstracted(self._inputs) as abstraction:

            def read(tree: Any) -> list[Form]:
                forms = [form for leaf in leaves(tree) for form in abstraction.forms(leaf)]
                if any(0 in form.shape for form in forms):
                    # PyTorch 2.9 gives one for a convolution that real arrays are too small for.
                    raise ValueError("Only real arrays can tell whether an empty one is right.")
                return forms

            self._trace = Trace(read)
            outputs = read(self._forward(abstraction.inputs))
            shapes = probe.model.state_shapes() | abstraction.parameter_shapes()
        return ShapeTrace(self._trace, outputs, shapes)

    def _forward(self, inputs: list[Any]) -> Any:
        inspector = self._probe.inspector
        with inspector.mode(self._training, False), inspector.intercepting(self._trace.around):
            model = self._probe.model
            return ModelCall(model)(inputs[0]) if len(inputs) == 1 else model.forward(*inputs)
