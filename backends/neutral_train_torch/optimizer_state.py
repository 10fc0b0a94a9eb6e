"""Reads and restores what a `torch.optim` optimizer has learned, but none of its settings."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from neutral_train.backend.helpers import map_leaves

_NOT_STATE = ("params", "param_names", "lr", "initial_lr")


class OptimizerState:
    def __init__(self, native: Optimizer) -> None:
        self._native = native
        self._first_settings = copy.deepcopy(self._group_settings())
        self._first_numbers = self._numbers()

    def _group_settings(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key not in _NOT_STATE}
            for group in self._native.param_groups
        ]

    def _numbers(self) -> dict[str, Any]:
        return {key: v for key, v in vars(self._native).items() if type(v) in (int, float)}

    def read(self, named: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        state = self._native.state
        # Some optimizers count in their groups, or on themselves. What has changed there is state.
        settings = zip(self._first_settings, self._group_settings(), strict=False)
        return {
            "parameters": {name: dict(state[p]) for name, p in named.items() if state.get(p)},
            "shared": {key: value for key, value in state.items() if isinstance(key, str)},
            "groups": [_changed(first, now) for first, now in settings],
            "attributes": _changed(self._first_numbers, self._numbers()),
            "wrapped": {
                name: [dict(inner.state.get(p, {})) for p in _parameters(inner)]
                for name, inner in _wrapped(self._native).items()
                if inner.state is not state
            },
        }

    def load(self, named: Mapping[str, torch.Tensor], saved: Mapping[str, Any]) -> None:
        native, wrapped = self._native, _wrapped(self._native)
        own = {named[name]: slots for name, slots in saved["parameters"].items()}
        holder = next((inner for inner in wrapped.values() if inner.state is native.state), native)
        _load(holder, own, saved["shared"])
        for name, slots in saved.get("wrapped", {}).items():
            pairs = zip(_parameters(wrapped[name]), slots, strict=True)
            _load(wrapped[name], {p: each for p, each in pairs if each}, {})
        for group, changed in zip(native.param_groups, saved["groups"], strict=False):
            group.update(changed)
        vars(native).update(saved.get("attributes", {}))


def _wrapped(native: Optimizer) -> dict[str, Optimizer]:
    """SAM and Lookahead leave the update, and its momentum, to another optimizer."""
    found = {name: each for name, each in vars(native).items() if isinstance(each, Optimizer)}
    deeper = {f"{a}.{b}": each for a, inner in found.items() for b, each in _wrapped(inner).items()}
    return found | deeper


def _parameters(native: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in native.param_groups for parameter in group["params"]]


def _load(native: Optimizer, slots: dict[torch.Tensor, Any], shared: Mapping[str, Any]) -> None:
    groups, state = native.param_groups, native.state
    loaded: dict[Any, Any]
    if _wrapped(native):  # Its own `load_state_dict` may be that of the optimizer inside it.
        loaded = {p: _on_device(each, p.device) for p, each in slots.items()} | dict(shared)
    else:
        packed = native.state_dict()
        numbers = (number for group in packed["param_groups"] for number in group["params"])
        number_of = dict(zip(_parameters(native), numbers, strict=True))
        packed["state"] = {number_of[p]: each for p, each in slots.items()} | dict(shared)
        native.load_state_dict(packed)
        loaded = dict(native.state)
        for parameter, saved in slots.items():
            kept = {key: value for key, value in saved.items() if _casting_spoils(value, parameter)}
            loaded[parameter] |= _on_device(kept, parameter.device)
        # Loading replaces these two, and would part them from an optimizer that shares them.
        native.param_groups, native.state = groups, state
    state.clear()
    state.update(loaded)
    for parameter in slots:
        _match_layout(parameter, state[parameter])


def _casting_spoils(value: object, parameter: torch.Tensor) -> bool:
    """PyTorch rebuilds each container, and rounds float32 state for a bfloat16 weight."""
    if not isinstance(value, torch.Tensor):
        return isinstance(value, (str, deque))
    is_wider = value.ndim > 0 and value.dtype is torch.float32 and parameter.element_size() < 4
    return is_wider and not torch.equal(value.to(parameter.dtype).float(), value)


def _on_device(slots: Any, device: torch.device) -> Any:
    return map_leaves(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, slots)


def _match_layout(parameter: torch.Tensor, slots: dict[str, Any]) -> None:
    """Fused kernels walk memory directly, so a channels-last weight needs state laid out alike."""
    for key, value in slots.items():
        same_shape = isinstance(value, torch.Tensor) and value.shape == parameter.shape
        if same_shape and value.stride() != parameter.stride():
            slots[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _changed(first: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if not _same(first.get(key), value)}


def _same(first: object, now: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(now, torch.Tensor):
        return torch.equal(first, now)
    try:
        return bool(first == now)
    except (RuntimeError, ValueError):  # Arrays have no single truth value.
        return False
