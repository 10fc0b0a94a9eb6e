"""A Gluon optimizer in the Optimizer role, with PyTorch's gradients and update.

The user sees MXNet's optimizer, with its rates. It holds the state too, except while a run updates.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from neutral_train.backend.contracts import Reading
from neutral_train.backend.helpers import attribute, map_leaves
from neutral_train_convert.bridge.arrays import to_tensors
from neutral_train_convert.bridge.update_rules import GluonRule, Rule, SpecRule
from neutral_train_convert.bridge.weights import Weights
from neutral_train_mxnet.native_optimizer import NativeOptimizer
from neutral_train_mxnet.spec_optimizer import SpecOptimizer
from neutral_train_torch.gradients import TorchGradients

_USING_THE_STATE = ("step", "update", "save_states", "load_states")


class BridgeOptimizer(TorchGradients):
    def __init__(self, own: SpecOptimizer | NativeOptimizer, weights: Weights) -> None:
        self._own, self._weights = own, weights
        self.native, self.rates, self.kind = own.native, own.rates, own.kind
        kind: Any = SpecRule if isinstance(own, SpecOptimizer) else GluonRule
        self._rule: Rule = kind(own, weights.device)
        self._holds_the_state = False
        self._named: dict[str, torch.Tensor] = {}
        self._named_at = -1
        weights.add(own.named)

    def _parameters(self) -> dict[str, torch.Tensor]:
        if self._named_at != self._weights.version:
            self._named = self._weights.tensors(self._own.named)
            self._named_at = self._weights.version
            for name in self._named:
                self._weights.links[self._own.named[name]].has_an_optimizer = True
        return self._named

    def _of_the_model(self) -> Iterable[torch.Tensor]:
        return (link.tensor for link in self._weights.links.values())

    def hold_gradients(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        self.settle_gradients(1)
        return super().hold_gradients(scalars)

    def settle_gradients(self, factor: float) -> None:
        self._weights.take_back()
        super().settle_gradients(factor)
        self._weights.note_change()

    def read(
        self, scalars: Sequence[torch.Tensor], watched: Mapping[str, torch.Tensor], clipping: bool
    ) -> Reading:
        self._weights.take_back()  # A hook may have changed weights or gradients.
        return super().read(scalars, watched, clipping)

    def step(self) -> None:
        if not self._holds_the_state:
            self._rule.load(to_tensors(self._own.state()["parameters"], self._weights.device))
            self._holds_the_state = True
        self._rule.update({n: x for n, x in self._parameters().items() if x.grad is not None})
        self._weights.note_change()

    def zero_gradients(self) -> None:
        for link in self._weights.links.values():
            if link.tensor.grad is not None:
                link.last_gradient = link.tensor.grad
        super().zero_gradients()

    def _hand_the_state_back(self) -> None:
        if self._holds_the_state:
            self.load_state(map_leaves(_on_host, self.state()))

    @contextmanager
    def run_scope(self) -> Iterator[None]:
        with ExitStack() as scopes:
            scopes.callback(self._hand_the_state_back)
            for name in (name for name in _USING_THE_STATE if hasattr(self.native, name)):
                method = _After(self._hand_the_state_back, self.native, name)
                scopes.enter_context(attribute(self.native, name, method))
            yield

    def state(self) -> dict[str, Any]:
        state = self._own.state()
        if self._holds_the_state:
            state["parameters"] = self._rule.exported()
        if isinstance(self._own, NativeOptimizer):
            self._weights.take_back()
            state["outside"] = self._weights.tensors(self._own.outside)
        return state

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._own.load_state(state)
        self._rule.slots.clear()
        self._holds_the_state = False

    def state_names(self) -> set[str]:
        return self._own.state_names()

    @property
    def portable_kind(self) -> str:
        return self._own.portable_kind

    def adam_betas(self) -> Sequence[float] | None:
        return self._own.adam_betas()

    def from_portable_state(self, slots: dict[str, Any], rate: float, step: int) -> dict[str, Any]:
        return self._own.from_portable_state(slots, rate, step)


class _After:
    """Stands in for a method, and does something first. A copy of its owner has the plain one."""

    def __init__(self, first: Callable[[], None], owner: object, name: str) -> None:
        self._first, self._method, self._place = first, getattr(owner, name), (owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._first()
        return self._method(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, self._place


def _on_host(leaf: Any) -> Any:
    return leaf.numpy(force=True) if torch.is_tensor(leaf) else leaf
