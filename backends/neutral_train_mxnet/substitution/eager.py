"""Applies the rules to operators that are called one by one."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mxnet import gluon, nd

from neutral_train.backend.contracts import Array
from neutral_train_mxnet.graphs import names_by_handle
from neutral_train_mxnet.numpy_mode import as_numpy, classic, is_numpy
from neutral_train_mxnet.substitution import heads
from neutral_train_mxnet.substitution.call import Call
from neutral_train_mxnet.substitution.casts import Casts
from neutral_train_mxnet.substitution.provenance import (
    is_leaf,
    listed,
    prediction_in,
    tag_predictions,
)
from neutral_train_mxnet.substitution.scope import (
    Scope,
    current_scope,
    in_training,
    rules_for,
    within,
)


def _calling_block() -> str:
    frame: Any = sys._getframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), gluon.Block):
        frame = frame.f_back
    return "A function" if frame is None else str(frame.f_locals["self"].name)


def with_rules(invoke: Callable[..., Any]) -> Callable[..., Any]:
    operators = names_by_handle([*rules_for(Scope(Casts("float16", True)), True), *heads.FOLLOWED])

    def invoked(handle: int, arrays: Any, keys: Any, values: Any, out: Any, *rest: Any) -> Any:
        if handle not in operators or (scope := current_scope()) is None:
            return invoke(handle, arrays, keys, values, out, *rest)
        operator, outputs, mark = operators[handle], None, None
        if any(marks := list(map(prediction_in, arrays))):
            mark = heads.follow(operator, dict(zip(keys, values, strict=True)), marks)
        if operator in rules_for(scope, True) and (
            rule := rules_for(scope, in_training()).get(operator)
        ):
            settings = dict(zip(keys, map(str, values), strict=True))
            call = eager_call(operator, classic(list(arrays)), settings)
            mark = heads.prediction_from(call)
            with within(None):  # A rule may use the operator that it replaces.
                outputs = rule(call)
            if outputs is not None and is_numpy(arrays[0]):
                outputs = as_numpy(outputs)
        if outputs is None:
            outputs = invoke(handle, arrays, keys, values, out, *rest)
        elif out is not None:
            for output, target in zip(listed(outputs), listed(out), strict=True):
                (nd.np.copy if is_numpy(target) else nd.identity)(output, out=target)
            outputs = out
        elif len(listed(outputs)) == 1:
            (outputs,) = listed(outputs)
        if mark is not None:
            tag_predictions(outputs, [mark])
        return outputs

    return invoked


def eager_call(operator: str, arrays: Sequence[Array], settings: dict[str, str]) -> Call:
    return Call(
        nd,
        operator,
        arrays,
        settings,
        on_cpu=arrays[0].ctx.device_type != "gpu",
        layer=_calling_block,
        dtype=lambda: np.dtype(arrays[0].dtype).name,
        is_leaf=lambda position: is_leaf(arrays[position]),
    )


def refusing_predictions(backward: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(backward)
    def checked(*args: Any, **kwargs: Any) -> None:
        given = [*args[1:2], kwargs.get("out_grad"), kwargs.get("head_grads")]
        for loss in listed(args[0] if args else kwargs["heads"]):
            # With a gradient for each element, the caller has differentiated a loss by hand.
            if (mark := prediction_in(loss)) and (loss.size == 1 or all(g is None for g in given)):
                heads.refuse_as_loss(mark)
        backward(*args, **kwargs)

    return checked
