"""A Gluon block in the Model role."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from neutral_train.backend import contracts
from neutral_train.backend.contracts import Array, Device, Model, Shape
from neutral_train.backend.helpers import listing
from neutral_train.errors import UsageError
from neutral_train_mxnet.arrays import from_numpy, overwrite
from neutral_train_mxnet.blocks import Block, Parameter, all_parameters, distinct_parameters, walk
from neutral_train_mxnet.numpy_mode import is_numpy, known_shape
from neutral_train_mxnet.statistics import (
    MXNetStatistics,
    blocks_with_statistics,
    has_frozen_statistics,
    is_norm,
    is_statistic,
    set_statistics_frozen,
)
from neutral_train_mxnet.substitution import substituting
from neutral_train_mxnet.traces import forget_all_traces, trace_each_mode

# For a block that another framework trains: what makes its model for `evaluate` and `predict`.
stand_ins: WeakKeyDictionary[Block, Callable[[], Model | None]] = WeakKeyDictionary()


def _is_initialised(parameter: Parameter) -> bool:
    return parameter._data is not None or bool(parameter._deferred_init)


def can_be_trained(name: str, parameter: Parameter) -> bool:
    is_constant = isinstance(parameter, gluon.Constant) or not parameter._differentiable
    return not is_constant and not is_statistic(name)


def _is_scale(name: str) -> bool:
    """In an imported graph there are no layers to look at, only names."""
    return name.endswith(("_gamma", "_beta"))


def _whole(parameter: Parameter) -> Array:
    """A sparse parameter holds only the rows that were last asked of its trainer's kvstore."""
    is_in_a_store = parameter._stype != "default" and parameter._trainer is not None
    return parameter._reduce() if is_in_a_store else parameter._data[0]


def refuse_the_other_mode(model: Block) -> None:
    """A parameter keeps the kind of array that it was initialised with."""
    is_on = mx.is_np_array()
    for name, parameter in all_parameters(model).items():
        if parameter._data is not None and is_numpy(parameter._data[0]) != is_on:
            raise UsageError(
                f"MXNet's NumPy mode is on, but {name} is an mx.nd array. Call npx.set_np() before "
                "you build the net, or npx.reset_np() now."
                if is_on
                else f"{name} is an mx.np array, but MXNet's NumPy mode is off. Call npx.set_np()."
            )


class MXNetModel(Model):
    def __init__(self, native: Block) -> None:
        self.native = native
        trace_each_mode(native)

    @property
    def device(self) -> Device:
        for parameter in all_parameters(self.native).values():
            if _is_initialised(parameter):
                return parameter.list_ctx()[0]
        return mx.cpu()

    @property
    def float_type(self) -> str:
        types = (parameter.dtype for parameter in all_parameters(self.native).values())
        name = np.dtype(next(types, None) or "float32").name
        return name if name in ("float16", "float64") else "float32"

    def move_to(self, device: Device) -> None:
        for parameter in distinct_parameters(self.native).values():
            if _is_initialised(parameter) and parameter.list_ctx() != [device]:
                parameter.reset_ctx(device)

    def cast(self, float_type: str) -> None:
        self.native.cast(float_type)

    def start_training(self) -> None:
        stand_ins.pop(self.native, None)
        refuse_the_other_mode(self.native)
        parameters = distinct_parameters(self.native)
        if missing := [name for name, p in parameters.items() if not _is_initialised(p)]:
            raise UsageError(
                f"These Gluon parameters are not initialised: {listing(missing)}. "
                "Call net.initialize(), or load weights, before training."
            )
        for name, parameter in parameters.items():
            if parameter._stype != "default":
                raise UsageError(
                    f"{name} is stored sparsely, as SparseEmbedding's weight is. MXNet then keeps "
                    "it in a kvstore, where a Trainer cannot save, average or restore it. Use "
                    "nn.Embedding(..., sparse_grad=True), which has the same sparse gradients."
                )
            if len(parameter.list_ctx()) > 1:
                raise UsageError(
                    f"{name} lives on {parameter.list_ctx()}, but a Trainer drives one device. "
                    "Initialise the net on one context, drop split_and_load, and start one process "
                    "for each device: `torchrun --nproc-per-node N script.py` or `mpiexec -n N`."
                )
        self._refuse_what_has_no_backward()
        trace_each_mode(self.native)  # Blocks may have been added since construction.

    def _refuse_what_has_no_backward(self) -> None:
        """MXNet would say so only inside the first backward pass."""
        for path, block in walk(self.native):
            if isinstance(block, gluon.contrib.cnn.ModulatedDeformableConvolution) and (
                block.deformable_conv_weight.grad_req != "null" and self.device.device_type != "gpu"
            ):
                raise UsageError(
                    f"MXNet cannot train {path[:-1] or 'this layer'} on a CPU: the backward pass "
                    "of its deformable convolution (dcnv2) exists only for GPUs. Train on PyTorch, "
                    "which has one: `--backend torch` for the CenterNet recipe, or "
                    "`neutral-train convert` for any model."
                )

    def run_scope(self) -> AbstractContextManager[object]:
        """Around a whole run, so that a step of the user's own gets true gradients too."""
        return substituting()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        refuse_the_other_mode(self.native)
        with substituting(), autograd.predict_mode():
            yield

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.native(*args, *self._in_order(len(args), kwargs) if kwargs else ())

    def signature(self) -> inspect.Signature:
        block = self.native
        if isinstance(block, gluon.SymbolBlock):
            names = [symbol.name for symbol in block._cached_graph[0]]
            names = [name if name.isidentifier() else f"data{n}" for n, name in enumerate(names)]
            arguments = [
                inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names
            ]
        elif type(block).forward is gluon.HybridBlock.forward:  # Without F and the parameters.
            arguments = list(inspect.signature(block.hybrid_forward).parameters.values())
            arguments = [
                a
                for n, a in enumerate(arguments)
                if (n or a.kind is a.VAR_POSITIONAL) and a.name not in block._reg_params
            ]
        else:
            arguments = list(inspect.signature(block.forward).parameters.values())
        return inspect.Signature([a for a in arguments if a.kind < a.KEYWORD_ONLY])

    def _in_order(self, num_given: int, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Gluon blocks take no keywords, so match them to the forward method's signature."""
        block, arguments = self.native, list(self.signature().parameters.values())
        arguments = [a for a in arguments[num_given:] if a.kind is a.POSITIONAL_OR_KEYWORD]
        try:
            bound = inspect.Signature(arguments).bind(**kwargs)
        except TypeError as error:
            raise UsageError(
                f"The batch has the keys {list(kwargs)}, but {type(block).__name__} takes "
                f"{[argument.name for argument in arguments]}: {error}."
            ) from None
        bound.apply_defaults()
        last_given = max(n for n, argument in enumerate(arguments) if argument.name in kwargs)
        return bound.args[: last_given + 1]

    def compile(self) -> None:
        self.native.hybridize(static_alloc=True, static_shape=True)

    def parameters(self) -> dict[str, contracts.Parameter]:
        blocks = [block for _, block in walk(self.native)]
        of_norms = {p for block in blocks if is_norm(block) for p in block._reg_params.values()}
        return {
            name: contracts.Parameter(p, p.grad_req != "null", p in of_norms or _is_scale(name))
            for name, p in distinct_parameters(self.native).items()
            if can_be_trained(name, p)
        }

    def set_frozen(self, frozen: bool) -> None:
        switched_off = {  # The layer was built without a scale or without a shift.
            getattr(block, name)
            for _, block in walk(self.native)
            for option, name in (("scale", "gamma"), ("center", "beta"))
            if getattr(block, "_kwargs", {}).get(option) is False
        }
        for parameter in self.parameters().values():
            if frozen or parameter.native in switched_off:
                parameter.native.grad_req = "null"
            elif not parameter.is_trainable:
                parameter.native.grad_req = "write"
        set_statistics_frozen(self.native, frozen)
        forget_all_traces()

    def training_flags(self) -> dict[str, bool]:
        parameters, blocks = self.parameters().items(), blocks_with_statistics(self.native).items()
        return {
            **{f"frozen {name}": not parameter.is_trainable for name, parameter in parameters},
            **{f"frozen statistics {path}": has_frozen_statistics(block) for path, block in blocks},
        }

    def set_training_flags(self, flags: Mapping[str, bool]) -> None:
        now = self.training_flags()
        changed = {key: on for key, on in flags.items() if now.get(key, on) != on}
        for name, parameter in self.parameters().items():
            if (frozen := changed.get(f"frozen {name}")) is not None:
                parameter.native.grad_req = "null" if frozen else "write"
        for path, block in blocks_with_statistics(self.native).items():
            if (frozen := changed.get(f"frozen statistics {path}")) is not None:
                set_statistics_frozen(block, frozen)
        if changed:
            forget_all_traces()

    def statistics(self) -> contracts.Statistics:
        return MXNetStatistics(self.native)

    def state(self) -> dict[str, Array]:
        parameters = all_parameters(self.native)
        return {name: _whole(p) for name, p in parameters.items() if p._data is not None}

    def state_shapes(self) -> dict[str, Shape | None]:
        return {name: known_shape(p.shape) for name, p in all_parameters(self.native).items()}

    def deferred_names(self) -> set[str]:
        return {name for name, p in all_parameters(self.native).items() if p._data is None}

    def exported_names(self) -> dict[str, str]:
        return {name: p.name for name, p in distinct_parameters(self.native).items()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        parameters, device = all_parameters(self.native), self.device
        for name, values in state.items():
            parameter = parameters[name]
            contexts = parameter.list_ctx() if _is_initialised(parameter) else [device]
            array = from_numpy(values, mx.cpu(), parameter.dtype)
            parameter.shape = array.shape
            if array.ndim not in (0, 3, 5) or parameter._data is None:
                parameter._load_init(array, contexts)
            else:  # Gluon would slice a scalar, and fail on some kernels.
                for target in parameter._data:
                    overwrite(target, array)
