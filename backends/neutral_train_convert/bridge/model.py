"""A Gluon block in the Model role, computed by PyTorch."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from mxnet import autograd, gluon

from neutral_train.backend.contracts import Array, Model, Precision, Statistics
from neutral_train.backend.helpers import attribute
from neutral_train.errors import ConversionError, UsageError
from neutral_train_convert.bridge.arrays import BridgeArrays, to_ndarrays, to_tensors
from neutral_train_convert.bridge.function import ConvertedFunction
from neutral_train_convert.bridge.hand_back import Detour, needs_a_gradient
from neutral_train_convert.bridge.tracing import arrays_in, filled, outline
from neutral_train_convert.bridge.weights import Weights
from neutral_train_mxnet.blocks import Block, all_parameters, distinct_parameters, walk
from neutral_train_mxnet.model import MXNetModel, stand_ins
from neutral_train_mxnet.statistics import is_statistic
from neutral_train_mxnet.substitution import substituting
from neutral_train_mxnet.substitution.provenance import prediction_in, tag_predictions
from neutral_train_torch.precision import best_type

_log = logging.getLogger("neutral_train")


class BridgeModel(MXNetModel):
    """Names, freezing and loading are Gluon's. The arrays that it gives out are tensors."""

    def __init__(self, native: Block, weights: Weights, arrays: BridgeArrays) -> None:
        super().__init__(native)
        if self.float_type == "float16":
            raise UsageError(
                'backend="torch" takes no float16 block. Call net.cast("float32"), and pass '
                "enable_amp=True."
            )
        self.weights = weights
        weights.device = arrays.resolve_device(super().device)
        self.converted = ConvertedFunction(native, type(native).__name__, weights, arrays)
        self.run_scopes: list[Callable[[], AbstractContextManager[object]]] = []
        self.unconverted_calls: set[str] = set()  # Of evaluation: why MXNet makes them.
        self.head_marks: list[Any] | None = None
        self._has_warned = False
        self._offer_itself()

    def _offer_itself(self) -> None:
        this = weakref.ref(self)
        stand_ins[self.native] = lambda: (model := this()) and InferenceModel(model)

    @property
    def device(self) -> torch.device:
        return self.weights.device

    def move_to(self, device: torch.device) -> None:
        self.weights.device = device  # No tensor has been made yet.

    def start_training(self) -> None:
        super().start_training()
        self._offer_itself()
        self.state()

    def _refuse_what_has_no_backward(self) -> None:
        """PyTorch has one for every layer."""

    @contextmanager
    def run_scope(self) -> Iterator[None]:
        with substituting(), self.weights.in_run(), ExitStack() as scopes:
            scopes.enter_context(_refusing_tensors())
            for scope in self.run_scopes:
                scopes.enter_context(scope())
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with substituting(), autograd.predict_mode():  # Without a look at each weight's kind.
            yield

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args = (*args, *self._in_order(len(args), kwargs)) if kwargs else args
        args = to_tensors(args, self.device)  # A hook may pass a batch of its own.
        outputs = self.converted(*args)
        if isinstance(vars(self.native).get("forward"), partial):
            self._show_to_the_watcher(args)
        is_one_operator = getattr(self.native, "_active", False) and not torch.is_tensor(outputs)
        return _reached_together(outputs) if is_one_operator else outputs

    def _show_to_the_watcher(self, args: Any) -> None:
        """A WatchHook has wrapped Gluon's layers, which only MXNet's own pass calls."""
        with autograd.record(autograd.is_training()):
            self.native(*to_ndarrays(args))

    def call_step(self, step_fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        """The function runs in MXNet, and its calls of the whole model in PyTorch."""
        block, detour = self.native, Detour(self.weights)
        own, calls = vars(block).get("forward"), list[bool]()

        def forward(*args: Any) -> Any:
            vars(block).pop("forward") if own is None else vars(block).update(forward=own)
            try:
                if autograd.is_recording() and any(map(needs_a_gradient, arrays_in(args))):
                    return block.forward(*args)  # That gradient must go on in MXNet.
                calls.append(True)
                with torch.set_grad_enabled(autograd.is_recording()):
                    return detour.enter(self.forward(*args))
            finally:
                vars(block)["forward"] = forward

        with attribute(block, "forward", forward):
            result = step_fn(block, detour.enter(batch))
        if not (calls or self._has_warned):
            self._has_warned = True
            _log.warning(
                "All of step_fn has run in MXNet, on the CPU. PyTorch takes only calls of the "
                "whole model, on inputs that need no gradient."
            )
        return detour.leave(result)

    def compile(self) -> None:
        self.converted.compiles = True

    def statistics(self) -> Statistics:
        return _Statistics(self.native, self.weights)

    def state(self) -> dict[str, Array]:
        self.weights.add(parameters := all_parameters(self.native))
        self.weights.take_back()
        return self.weights.tensors(parameters)

    def load_state(self, state: Any) -> None:
        MXNetModel(self.native).load_state(state)


def _reached_together(outputs: Any) -> Any:
    """In a hybridized block, an output that the loss ignores gets a gradient of zeros.

    So its layers decay, and go on with their momentum.
    """
    tensors = arrays_in(outputs)
    if len(trained := [x for x in tensors if x.requires_grad]) < 2:
        return outputs
    joined = iter(_Together.apply(*trained))  # type: ignore[no-untyped-call]
    return filled(outline(outputs), (next(joined) if x.requires_grad else x for x in tensors))


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> Any:
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def _refusing_tensors() -> AbstractContextManager[object]:
    """For a step of the user's own, which would hand the Trainer's batch to a block."""
    call = gluon.Block.__call__

    def checked(self: Block, *args: Any) -> Any:
        if any(map(torch.is_tensor, arrays_in(args))):
            raise ConversionError(
                'With backend="torch", a step of your own gets PyTorch\'s tensors, which a Gluon '
                "block cannot take. Move the calls of the model and the loss into step_fn."
            )
        return call(self, *args)

    return patch.object(gluon.Block, "__call__", checked)


class InferenceModel(MXNetModel):
    """Takes and gives MXNet's arrays, so that Gluon's metrics work as they are."""

    def __init__(self, trained: BridgeModel) -> None:
        self.native, self._trained = trained.native, trained

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self._trained.evaluating(), torch.no_grad():
            yield

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trained, form = self._trained, repr((len(args), *kwargs))
        if form not in trained.unconverted_calls:
            try:
                outputs = to_ndarrays(trained.forward(*args, **kwargs))
            except ConversionError as error:
                trained.unconverted_calls.add(form)
                _log.warning("MXNet makes this evaluation, on the CPU. %s", error)
            else:
                tag_predictions(arrays_in(outputs), self._head_marks(args, kwargs))
                return outputs
        return super().forward(*args, **kwargs)

    def _head_marks(self, args: Any, kwargs: Any) -> list[Any]:
        """Which outputs are a loss head's probabilities. A loss for logits refuses those."""
        if self._trained.head_marks is None:
            has_graphs = any(isinstance(each, gluon.SymbolBlock) for _, each in walk(self.native))
            outputs = super().forward(*args, **kwargs) if has_graphs else ()
            self._trained.head_marks = list(map(prediction_in, arrays_in(outputs)))
        return self._trained.head_marks


class _Statistics(Statistics):
    def __init__(self, block: Block, weights: Weights) -> None:
        self._weights = weights
        self._named = {n: p for n, p in distinct_parameters(block).items() if is_statistic(n)}
        self._saved: dict[str, torch.Tensor] = {}

    def remember(self) -> None:
        self._weights.begin_step()
        if not self._named:
            return
        self._weights.take_back()
        now = self.watched()
        if now.keys() != self._saved.keys():
            self._saved = {name: tensor.clone() for name, tensor in now.items()}
        elif now:
            torch._foreach_copy_(list(self._saved.values()), list(now.values()))

    def restore(self) -> None:
        self._weights.take_back()
        for name, tensor in self.watched().items():
            tensor.copy_(self._saved.get(name, torch.tensor(float(name.endswith("var")))))
        self._weights.note_change()

    def watched(self) -> dict[str, torch.Tensor]:
        return self._weights.tensors(self._named)


class BridgePrecision(Precision):
    def __init__(self, model: Model, low_type: str | None) -> None:
        self._device_type = model.device.type
        self.low_type = best_type(model.device) if low_type == "auto" else low_type

    @contextmanager
    def training_scope(self) -> Iterator[None]:
        """MXNet's mode decides which branch runs, as it does in Gluon."""
        with torch.enable_grad(), substituting(), autograd.record():
            yield

    def low_precision_scope(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device_type, getattr(torch, str(self.low_type)))
