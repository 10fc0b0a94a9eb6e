"""One use of an operator, on arrays or on symbols."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from neutral_train_mxnet.numpy_mode import as_numpy

Value = Any  # An NDArray or a Symbol.


@dataclass(frozen=True)
class Call:
    F: Any  # `mx.nd` or `mx.sym`, as in `hybrid_forward`.
    operator: str
    inputs: Sequence[Value]
    settings: Mapping[str, str]
    on_cpu: bool
    # Functions, because few rules ask and the answers take a walk over the graph.
    layer: Callable[[], str]
    dtype: Callable[[], str | None]  # Of the first input. None if MXNet cannot infer it.
    is_leaf: Callable[[int], bool]  # That input's gradient is written straight to a parameter's.

    def run(self, *inputs: Value, **changed: object) -> Value:
        """Apply the operator itself to `inputs`, with some settings changed."""
        settings = {**self.settings, **changed}
        if self.operator.startswith("_np_"):  # Rules see classic arrays and symbols only.
            function = getattr(self.F.np._op, self.operator.removeprefix("_np_"))
            return function(*map(as_numpy, inputs), **settings).as_nd_ndarray()
        return getattr(self.F, self.operator)(*inputs, **settings)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.settings.get(name, "None")
        return default if value == "None" else value.lower() in ("true", "1")

    def integers(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"-?\d+", self.settings.get(name, ""))))


# Returns one output or a list of them, or None to leave the call as it is.
Rule = Callable[[Call], Value | None]
