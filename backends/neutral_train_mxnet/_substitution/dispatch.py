"""The scopes, and the two places where every operator passes: an eager call and a `CachedOp`.

Both are wrapped once for the process, and do nothing new outside a scope.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet import MXNetError, autograd, gluon, nd, sym
from mxnet.base import _LIB, c_str, check_call

from neutral_train.backend._patching import attribute
from neutral_train.backend.contracts import Array
from neutral_train_mxnet._blocks import Block
from neutral_train_mxnet._graph_json import to_json, to_symbol
from neutral_train_mxnet._substitution import casts, gradients, heads
from neutral_train_mxnet._substitution.call import Call, Rule
from neutral_train_mxnet._substitution.casts import Casts
from neutral_train_mxnet._substitution.graph import Inputs, Rewrite
from neutral_train_mxnet._substitution.heads import Prediction

_NativeCachedOp = nd.CachedOp


class _Scope(NamedTuple):
    casts: Casts | None


_scope: ContextVar[_Scope | None] = ContextVar("substitution", default=None)


@contextmanager
def _within(scope: _Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def substituting() -> AbstractContextManager[None]:
    """What is recorded in this scope has a true gradient."""
    return _within(_Scope(None))


def casting(to: Casts) -> AbstractContextManager[None]:
    """Like `substituting`, in mixed precision."""
    return _within(_Scope(to))


def _is_training() -> bool:
    return bool(autograd.is_recording() or autograd.is_training())


@functools.cache
def _rules(scope: _Scope, is_training: bool) -> dict[str, Rule]:
    # Heads go in evaluation too: an unused label would fix the batch size.
    rules = dict(heads.RULES)
    if is_training:
        rules |= {**gradients.RULES, "IdentityAttachKLSparseReg": heads.refuse_penalty}
    if scope.casts is not None:
        cast = functools.partial(casts.in_low_precision, scope.casts)
        rules |= dict.fromkeys(casts.OPERATORS, cast)
    return rules


def install() -> None:
    register, block = mx.ndarray.register, gluon.HybridBlock
    register._imperative_invoke = _with_rules(register._imperative_invoke)
    nd.CachedOp = _CachedOp
    block._call_cached_op = _with_our_cached_op(block._call_cached_op)
    block._infer_attrs = _without_unused_parameters(block._infer_attrs)
    nd.NDArray.backward = _refusing_predictions(nd.NDArray.backward)
    autograd.backward = _refusing_predictions(autograd.backward)


def _mark_of(array: Array) -> Prediction | None:
    return getattr(array.handle, "prediction", None)


def _mark(outputs: Any, marks: Sequence[Prediction | None]) -> None:
    for array, mark in zip(_listed(outputs), marks, strict=False):
        if mark is not None:
            array.handle.prediction = mark  # An NDArray itself takes no attributes.


def _listed(arrays: Any) -> Sequence[Array]:
    return arrays if isinstance(arrays, (list, tuple)) else [arrays]


def _is_leaf(array: Array) -> bool:
    if array.grad is not None:
        return True
    try:
        return autograd.get_symbol(array).get_children() is None
    except MXNetError:  # It is in no recorded graph.
        return True


def _calling_block() -> str:
    frame: Any = sys._getframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), gluon.Block):
        frame = frame.f_back
    return "A function" if frame is None else str(frame.f_locals["self"].name)


def _with_rules(invoke: Callable[..., Any]) -> Callable[..., Any]:
    operators = {}
    for name in (*_rules(_Scope(Casts("float16", True)), True), *heads.FOLLOWED):
        handle = ctypes.c_void_p()
        check_call(_LIB.NNGetOpHandle(c_str(name), ctypes.byref(handle)))
        operators[handle.value] = name

    def invoked(handle: int, arrays: Any, keys: Any, values: Any, out: Any, *rest: Any) -> Any:
        if handle not in operators or (scope := _scope.get()) is None:
            return invoke(handle, arrays, keys, values, out, *rest)
        operator, outputs, mark = operators[handle], None, None
        if any(marks := list(map(_mark_of, arrays))):
            mark = heads.follow(operator, dict(zip(keys, values, strict=True)), marks)
        if operator not in heads.FOLLOWED and (rule := _rules(scope, _is_training()).get(operator)):
            call = _eager_call(operator, arrays, dict(zip(keys, map(str, values), strict=True)))
            mark = heads.prediction_from(call)
            with _within(None):  # A rule may use the operator that it replaces.
                outputs = rule(call)
        if outputs is None:
            outputs = invoke(handle, arrays, keys, values, out, *rest)
        elif out is not None:
            for output, target in zip(_listed(outputs), _listed(out), strict=True):
                nd.identity(output, out=target)
            outputs = out
        elif len(_listed(outputs)) == 1:
            (outputs,) = _listed(outputs)
        if mark is not None:
            _mark(outputs, [mark])
        return outputs

    return invoked


def _eager_call(operator: str, arrays: Sequence[Array], settings: dict[str, str]) -> Call:
    return Call(
        nd,
        operator,
        arrays,
        settings,
        on_cpu=arrays[0].context.device_type != "gpu",
        layer=_calling_block,
        dtype=lambda: np.dtype(arrays[0].dtype).name,
        is_leaf=lambda position: _is_leaf(arrays[position]),
    )


class _Variant(NamedTuple):
    cached_op: Any  # None where no rule applies.
    positions: list[int]  # Of its inputs, among the original's.
    predictions: list[Prediction | None]


class _CachedOp(_NativeCachedOp):  # type: ignore[misc, valid-type]
    """A compiled graph that keeps its symbol, to compile it again under each scope's rules."""

    def __init__(self, symbol: sym.Symbol, flags: Any = ()) -> None:
        super().__init__(symbol, flags)
        self._symbol, self._flags = symbol, dict(flags)
        self._variants: dict[object, _Variant] = {}
        self._op_hook: tuple[Any, ...] = ()

    def _register_op_hook(self, *hook: Any) -> None:
        super()._register_op_hook(*hook)
        self._op_hook = hook

    def __call__(self, *args: Array, **kwargs: Any) -> Any:
        scope = _scope.get()
        if scope is None or not args or self.is_np_sym:
            return super().__call__(*args, **kwargs)
        data = [args[n] for n in self._flags.get("data_indices", ())] or args
        on_cpu, is_training = data[0].context.device_type != "gpu", _is_training()
        key = (scope, is_training, on_cpu, *((each.dtype, _mark_of(each)) for each in data))
        if key not in self._variants:
            self._variants[key] = self._compile(_rules(scope, is_training), args, on_cpu)
        cached_op, positions, predictions = self._variants[key]
        if cached_op is None:
            outputs = super().__call__(*args, **kwargs)
        else:
            if self._op_hook:
                cached_op._register_op_hook(*self._op_hook)
            outputs = cached_op(*(args[n] for n in positions), **kwargs)
        _mark(outputs, predictions)
        return outputs

    def _compile(self, rules: dict[str, Rule], args: Sequence[Array], on_cpu: bool) -> _Variant:
        names = self._symbol.list_inputs()
        arrays = dict(zip(names, args, strict=True))
        inputs = Inputs(
            dtypes={name: array.dtype for name, array in arrays.items()},
            predictions={name: _mark_of(array) for name, array in arrays.items()},
            is_leaf=lambda name: _is_leaf(arrays[name]),
        )
        rewrite = Rewrite(to_json(self._symbol), rules, inputs, on_cpu)
        if rewrite.graph is None:
            return _Variant(None, [], rewrite.predictions)
        symbol, position_of = to_symbol(rewrite.graph), {name: n for n, name in enumerate(names)}
        positions, flags = [position_of[name] for name in symbol.list_inputs()], dict(self._flags)
        for flag in flags.keys() & {"data_indices", "param_indices"}:
            listed = {names[n] for n in flags[flag]}
            flags[flag] = [n for n, old in enumerate(positions) if names[old] in listed]
        cached_op = _NativeCachedOp(symbol, list(flags.items()))
        return _Variant(cached_op, positions, rewrite.predictions)


def _with_our_cached_op(call: Callable[..., Any]) -> Callable[..., Any]:
    def called(block: Block, *args: Any) -> Any:
        if type(block._cached_op) is _NativeCachedOp and _scope.get() is not None:
            # It was traced before this module was imported.
            is_data = [is_data for is_data, _ in block._cached_op_args]
            flags = [
                ("data_indices", [n for n, each in enumerate(is_data) if each]),
                ("param_indices", [n for n, each in enumerate(is_data) if not each]),
            ]
            block._cached_op = _CachedOp(block._cached_graph[1], flags + block._flags)
        return call(block, *args)

    return called


def _without_unused_parameters(infer: Callable[..., None]) -> Callable[..., None]:
    """Gluon looks up every parameter's shape in the trace, and fails on one that is not in it."""

    def inferred(block: Block, function: str, name: str, *args: Any) -> None:
        if _scope.get() is None:
            return infer(block, function, name, *args)
        in_trace = set(block._get_graph(*args)[1].list_inputs())
        used = {key: p for key, p in block.collect_params().items() if p.name in in_trace}
        with attribute(block, "collect_params", lambda: used):
            return infer(block, function, name, *args)

    return inferred


def _refusing_predictions(backward: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(backward)
    def checked(*args: Any, **kwargs: Any) -> None:
        given = [*args[1:2], kwargs.get("out_grad"), kwargs.get("head_grads")]
        for loss in _listed(args[0] if args else kwargs["heads"]):
            # With a gradient for each element, the caller has differentiated a loss by hand.
            if (mark := _mark_of(loss)) and (loss.size == 1 or all(g is None for g in given)):
                heads.refuse_as_loss(mark)
        backward(*args, **kwargs)

    return checked
