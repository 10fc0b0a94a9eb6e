"""Looks inside an `nn.Module`."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Abstraction, Around, Form, Inspector, Model
from neutral_train.backend.helpers import attribute, remembered
from neutral_train.errors import UsageError
from neutral_train_torch.descriptions import describe
from neutral_train_torch.loss_terms import has_nested_backward
from neutral_train_torch.sharded import fsdp_modules

Tensors = dict[str, torch.Tensor]

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


class _MetaTensors(Abstraction):
    def __init__(self, inputs: Sequence[Form]) -> None:
        self.inputs = [
            torch.empty(form.shape, dtype=getattr(torch, form.dtype), device="meta")
            for form in inputs
        ]

    def forms(self, value: object) -> list[Form]:
        if not isinstance(value, torch.Tensor):
            return []
        return [Form(tuple(value.shape), str(value.dtype).removeprefix("torch."))]


class TorchInspector(Inspector):
    describe = staticmethod(describe)

    def __init__(self, model: Model) -> None:
        self._module: nn.Module = model.unwrapped
        self._compiled = model.native if "_orig_mod" in model.native._modules else None

    def layers(self) -> dict[str, Any]:
        named = self._module.named_modules()
        return {path: layer for path, layer in named if "parametrizations" not in path.split(".")}

    @contextmanager
    def intercepting(self, around: Around, split: bool = False) -> Iterator[None]:
        def call(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return around(path, forward, args, kwargs) if is_open else forward(*args, **kwargs)

        is_open = [True]  # A copy of the model that is made inside keeps these wrappers.
        with ExitStack() as undo:
            undo.callback(is_open.clear)
            if "torch._dynamo" in sys.modules:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            # The fused attention path would call none of a transformer's layers.
            mha = torch.backends.mha
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            for path, layer in self.layers().items():
                if (forward := getattr(layer, "forward", None)) is not None:
                    wrapped = partial(call, path, forward)
                    vars(wrapped)["__wrapped__"] = forward  # For `inspect.signature`.
                    undo.enter_context(attribute(layer, "forward", wrapped))
            yield

    def _tensors(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yield the full name of each tensor, the dict that holds it, and its key there."""
        for path, layer in self._module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                for store in (layer._parameters, layer._buffers, vars(layer)):
                    keys = [key for key, value in store.items() if isinstance(value, torch.Tensor)]
                    yield from ((f"{path}.{key}".lstrip("."), store, key) for key in keys)

    def _replace(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        new: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Tied tensors stay tied.
        for _, store, key in self._tensors():
            if id(old := store[key]) not in new:
                new[id(old)] = (old, convert(old))
            store[key] = new[id(old)][1]

    @contextmanager
    def scratch(self, float_type: str | None = None) -> Iterator[None]:
        def type_for(tensor: torch.Tensor) -> torch.dtype:
            converts = float_type is not None and tensor.is_floating_point()
            return getattr(torch, str(float_type)) if converts else tensor.dtype

        def copy_unless_initialised(old: torch.Tensor) -> torch.Tensor:
            if is_lazy(old):
                return _lazy_like(old, old.device, type_for(old))
            return old if old in initialised else old.detach().to(type_for(old), copy=True)

        module = self._module
        if fsdp_modules(module):
            raise UsageError("This needs the whole model. Load a checkpoint into a plain one.")
        # These keep their identity, for the sake of the user's own lists of them.
        initialised = {t for t in (*module.parameters(), *module.buffers()) if not is_lazy(t)}
        saved = [(t, t.data, t.grad if t.is_leaf else None, t.requires_grad) for t in initialised]
        modes = [(layer, layer.training) for layer in module.modules()]
        with ExitStack() as undo:
            undo.enter_context(remembered(module.modules()))
            undo.callback(_restore, saved, modes)
            for held in (value for layer in module.modules() for value in vars(layer).values()):
                if isinstance(held, torch.Generator):
                    undo.callback(held.set_state, held.get_state())
            if float_type is not None:  # For the tensors that a forward pass makes.
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(getattr(torch, float_type))
            for tensor in initialised:
                tensor.grad, tensor.data = None, tensor.data.to(type_for(tensor), copy=True)
            self._replace(copy_unless_initialised)
            for layer in module.modules():
                if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
                    layer.sparse = False  # Second derivatives and Adam need dense gradients.
            yield

    @contextmanager
    def mode(self, training: bool, recording: bool) -> Iterator[None]:
        self._module.train(training)
        with torch.set_grad_enabled(recording):
            yield

    def freeze(self, names: Collection[str]) -> None:
        for name, parameter in self._module.named_parameters(remove_duplicate=False):
            if name in names:
                parameter.requires_grad = False

    @contextmanager
    def without_dropout(self) -> Iterator[list[float]]:
        rates: list[float] = []
        attend = functional.scaled_dot_product_attention

        def passing(
            input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
        ) -> Any:
            rates.extend([p] if training and p else [])
            return input

        def attend_to_all(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Any:
            if len(args) > 4:  # The rate is the fifth argument.
                dropout_p, args = args[4], (*args[:4], 0.0, *args[5:])
            rates.extend([dropout_p] if dropout_p else [])
            return attend(*args, **kwargs)

        with ExitStack() as undo:
            for name in _DROPOUTS:
                undo.enter_context(attribute(functional, name, passing))
            undo.enter_context(attribute(functional, "scaled_dot_product_attention", attend_to_all))
            for layer in self._module.modules():
                if isinstance(layer, nn.RNNBase):
                    undo.enter_context(attribute(layer, "dropout", 0.0))
            yield rates

    def compiled_paths(self) -> list[str]:
        return [] if self._compiled is None else [""]

    @contextmanager
    def compiling(self, path: str) -> Iterator[None]:
        compiled: Any = self._compiled

        def forward(*args: Any, **kwargs: Any) -> Any:
            del vars(self._module)["forward"]  # The compiled module calls this one.
            try:
                return compiled(*args, **kwargs)
            finally:
                vars(self._module)["forward"] = forward

        with attribute(self._module, "forward", forward):
            yield

    @contextmanager
    def abstracted(self, inputs: Sequence[Form]) -> Iterator[Abstraction]:
        def on_meta(old: torch.Tensor) -> torch.Tensor:
            if is_lazy(old):
                return _lazy_like(old, torch.device("meta"), old.dtype)
            new = torch.empty_like(old, device="meta")
            return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new

        with remembered(self._module.modules()), torch.device("meta"):
            self._replace(on_meta)
            yield _MetaTensors(inputs)

    def tap(self, array: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        handle = torch.zeros_like(array, requires_grad=True)
        return array + handle, handle

    def _trainable(self) -> Tensors:
        named = self._module.named_parameters()
        return {name: p for name, p in named if p.requires_grad and not is_lazy(p)}

    def gradients(
        self, loss: torch.Tensor, taps: Sequence[Any] = ()
    ) -> tuple[Tensors, list[torch.Tensor | None]]:
        named = self._trainable()
        if not loss.requires_grad or not (named or taps):
            return {}, [None] * len(taps)
        wanted = [*named.values(), *taps]
        found: Sequence[Any] = (
            _through_backward(loss, wanted)
            if has_nested_backward(loss)
            else torch.autograd.grad(loss, wanted, allow_unused=True)
        )
        by_name = {name: g for name, g in zip(named, found, strict=False) if g is not None}
        return by_name, list(found[len(named) :])

    def stored_gradients(self) -> Tensors:
        return {name: p.grad for name, p in self._trainable().items() if p.grad is not None}

    def hessian_product(self, loss: torch.Tensor) -> Callable[[Mapping[str, Any]], Tensors] | None:
        if has_nested_backward(loss):
            return None
        named = self._trainable()
        parameters = list(named.values())

        def product(vector: Mapping[str, torch.Tensor]) -> Tensors:
            found = torch.autograd.grad(
                list(curved.values()),
                parameters,
                [vector[name] for name in curved],
                retain_graph=True,
                allow_unused=True,
            )
            return {name: g for name, g in zip(named, found, strict=True) if g is not None}

        try:
            first = torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True)
            pairs = zip(named, first, strict=True)
            curved = {name: g for name, g in pairs if g is not None and g.requires_grad}
            product({name: torch.ones_like(p) for name, p in named.items()})
        except RuntimeError:  # Some operator has no second derivative.
            return None
        return product

    def devices(self) -> dict[str, torch.device]:
        # A scalar on the CPU goes with any device.
        tensors = {name: store[key] for name, store, key in self._tensors()}
        return {
            name: t.device for name, t in tensors.items() if is_lazy(t) or t.ndim or not t.is_cpu
        }


def _through_backward(loss: torch.Tensor, wanted: list[torch.Tensor]) -> list[Any]:
    for tensor in wanted:
        tensor.grad = None
    loss.backward()
    return [tensor.grad for tensor in wanted]


def _lazy_like(old: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    kind: Any = type(old)
    new: torch.Tensor = kind(old.requires_grad, device, dtype)
    return new


def _restore(saved: list[Any], modes: list[tuple[nn.Module, bool]]) -> None:
    for tensor, data, gradient, requires_grad in saved:
        tensor.grad = None
        tensor.data = data
        if tensor.is_leaf:
            tensor.grad, tensor.requires_grad = gradient, requires_grad
    for layer, training in modes:  # A scripted layer keeps its mode elsewhere.
        layer.training = training
