"""A Gluon loss on PyTorch's outputs: converted if it can be, else run in MXNet."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from mxnet import gluon, nd

from neutral_train.errors import ConversionError
from neutral_train_convert.bridge.arrays import BridgeArrays, to_tensors
from neutral_train_convert.bridge.function import ConvertedFunction
from neutral_train_convert.bridge.hand_back import Detour
from neutral_train_convert.bridge.settings import Settings
from neutral_train_convert.bridge.weights import Weights
from neutral_train_mxnet.loss_terms import is_further_term

_log = logging.getLogger("neutral_train")

_MOST_CONVERSIONS = 3  # A weight that moves at each step would cost one every time.


class GluonLoss:
    def __init__(self, loss: Callable[..., Any], weights: Weights, arrays: BridgeArrays) -> None:
        self._loss, self._weights = loss, weights
        name = type(loss).__name__ if isinstance(loss, gluon.Block) else "loss_fn"
        self._converted: ConvertedFunction | None
        self._converted = ConvertedFunction(loss, name, weights, arrays, _MOST_CONVERSIONS)
        self._has_run = False

    def __call__(self, *args: Any) -> Any:
        if self._converted is not None:
            try:
                return self._in_pytorch(self._converted, to_tensors(args, self._weights.device))
            except ConversionError as error:
                self._converted = None
                _log.info(
                    "The loss runs in MXNet, on the CPU, and hands its gradient back. %s", error
                )
        return self._in_mxnet(args)

    def _in_pytorch(self, converted: ConvertedFunction, args: Any) -> Any:
        if self._has_run:
            return converted(*args)
        if not Settings(self._loss).is_plain:
            raise ConversionError("It uses Python objects that a trace cannot follow.")
        result, self._has_run = converted(*args), True
        _log.info("The loss is converted, and stays on the device.")
        return result

    def _in_mxnet(self, args: Any) -> Any:
        detour = Detour(self._weights)
        result = self._loss(*detour.enter(args))
        terms = detour.leave(result)
        if isinstance(result, Mapping) and isinstance(result.get("loss"), nd.NDArray):
            # The Trainer adds a term to "loss" if it has a node of its own in the graph.
            others = {k: v for k, v in result.items() if k != "loss" and isinstance(v, nd.NDArray)}
            further = [k for k, term in others.items() if is_further_term(term, result["loss"])]
            return {**terms, **{name: terms[name].clone() for name in further}}
        return terms
