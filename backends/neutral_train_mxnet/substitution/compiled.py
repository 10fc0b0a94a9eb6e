"""Applies the rules to compiled graphs: those of hybridized blocks and of a `SymbolBlock`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mxnet import nd, sym

from neutral_train.backend.contracts import Array
from neutral_train.backend.helpers import attribute
from neutral_train_mxnet.blocks import Block
from neutral_train_mxnet.graphs import to_json, to_symbol
from neutral_train_mxnet.substitution.call import Rule
from neutral_train_mxnet.substitution.graph import GraphRewrite, Inputs
from neutral_train_mxnet.substitution.heads import Prediction
from neutral_train_mxnet.substitution.provenance import is_leaf, prediction_in, tag_predictions
from neutral_train_mxnet.substitution.scope import Scope, current_scope, in_training, rules_for

_NativeCachedOp = nd.CachedOp


class _RewrittenOp(NamedTuple):
    cached_op: Any  # None where no rule applies.
    positions: list[int]  # Of its inputs, among the original's.
    predictions: list[Prediction | None]


class CachedOp(_NativeCachedOp):  # type: ignore[misc, valid-type]
    """A compiled graph that keeps its symbol, to compile it again under each scope's rules."""

    def __init__(self, symbol: sym.Symbol, flags: Any = ()) -> None:
        super().__init__(symbol, flags)
        self._symbol, self._flags = symbol, dict(flags)
        self._variants: dict[object, _RewrittenOp] = {}
        self._has_rules: dict[Scope, bool] = {}
        self._op_hook: tuple[Any, ...] = ()

    def _register_op_hook(self, *hook: Any) -> None:
        super()._register_op_hook(*hook)
        self._op_hook = hook

    def __call__(self, *args: Array, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is None or not args:
            return super().__call__(*args, **kwargs)
        data = [args[n] for n in self._flags.get("data_indices", ())] or args
        if not (self._has_rules_in(scope) or any(map(prediction_in, data))):
            return super().__call__(*args, **kwargs)
        on_cpu, is_training = data[0].ctx.device_type != "gpu", in_training()
        key = (scope, is_training, on_cpu, *((each.dtype, prediction_in(each)) for each in data))
        if key not in self._variants:
            self._variants[key] = self._compile(rules_for(scope, is_training), args, on_cpu)
        cached_op, positions, predictions = self._variants[key]
        if cached_op is None:
            outputs = super().__call__(*args, **kwargs)
        else:
            if self._op_hook:
                cached_op._register_op_hook(*self._op_hook)
            outputs = cached_op(*(args[n] for n in positions), **kwargs)
        tag_predictions(outputs, predictions)
        return outputs

    def _has_rules_in(self, scope: Scope) -> bool:
        """Most graphs have none, and are spared the questions to MXNet that choose a variant."""
        if scope not in self._has_rules:
            text = self._symbol.tojson()  # Holds the bodies of loops too.
            self._has_rules[scope] = any(
                f'"op": "{name}"' in text for name in rules_for(scope, True)
            )
        return self._has_rules[scope]

    def _compile(self, rules: dict[str, Rule], args: Sequence[Array], on_cpu: bool) -> _RewrittenOp:
        names = self._symbol.list_inputs()
        arrays = dict(zip(names, args, strict=True))
        inputs = Inputs(
            dtypes={name: array.dtype for name, array in arrays.items()},
            predictions={name: prediction_in(array) for name, array in arrays.items()},
            is_leaf=lambda name: is_leaf(arrays[name]),
        )
        rewrite = GraphRewrite(to_json(self._symbol), rules, inputs, on_cpu)
        if rewrite.graph is None:
            return _RewrittenOp(None, [], rewrite.predictions)
        symbol, position_of = to_symbol(rewrite.graph), {name: n for n, name in enumerate(names)}
        positions, flags = [position_of[name] for name in symbol.list_inputs()], dict(self._flags)
        for flag in flags.keys() & {"data_indices", "param_indices"}:
            of_kind = {names[n] for n in flags[flag]}
            flags[flag] = [n for n, old in enumerate(positions) if names[old] in of_kind]
        cached_op = _NativeCachedOp(symbol, list(flags.items()))
        cached_op.is_np_sym = self.is_np_sym  # It decides the kind of the outputs.
        return _RewrittenOp(cached_op, positions, rewrite.predictions)


def with_our_cached_op(call: Callable[..., Any]) -> Callable[..., Any]:
    def called(block: Block, *args: Any) -> Any:
        if type(block._cached_op) is _NativeCachedOp and current_scope() is not None:
            # It was traced before this module was imported.
            is_data = [is_data for is_data, _ in block._cached_op_args]
            flags = [
                ("data_indices", [n for n, each in enumerate(is_data) if each]),
                ("param_indices", [n for n, each in enumerate(is_data) if not each]),
            ]
            block._cached_op = CachedOp(block._cached_graph[1], flags + block._flags)
        return call(block, *args)

    return called


def without_unused_parameters(infer: Callable[..., None]) -> Callable[..., None]:
    """Gluon looks up every parameter's shape in the trace, and fails on one that is not in it."""

    def inferred(block: Block, function: str, name: str, *args: Any) -> None:
        if current_scope() is None:
            return infer(block, function, name, *args)
        in_trace = set(block._get_graph(*args)[1].list_inputs())
        used = {key: p for key, p in block.collect_params().items() if p.name in in_trace}
        with attribute(block, "collect_params", lambda: used):
            return infer(block, function, name, *args)

    return inferred
