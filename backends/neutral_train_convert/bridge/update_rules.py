"""The update of a spec or of a `gluon.Trainer`, on PyTorch's kernels and with MXNet's meaning.

A rule's state has the layout of the MXNet backend's, which is what checkpoints hold.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
import torch

from neutral_train.errors import UsageError
from neutral_train_mxnet.native_optimizer import NativeOptimizer
from neutral_train_mxnet.spec_optimizer import SpecOptimizer

Tensors = Mapping[str, torch.Tensor]
Slots = dict[str, Any]


def _rounded(setting: float) -> float:
    """MXNet's kernels take their settings in float32."""
    return float(np.float32(setting))


class Rule(ABC):
    """One of PyTorch's optimizers does the work. Its groups are set anew for each update."""

    def __init__(self, kind: Any, device: torch.device, **settings: Any) -> None:
        self._device = device
        self._is_fused = kind is not torch.optim.RMSprop and device.type in ("cpu", "cuda")
        settings["fused" if self._is_fused else "foreach"] = True
        self._inner = kind([torch.zeros(1, device=device, requires_grad=True)], **settings)
        self.slots: dict[str, Slots] = defaultdict(dict)

    @abstractmethod
    def update(self, tensors: Tensors) -> None:
        """Update those that have a gradient."""

    @abstractmethod
    def exported(self) -> dict[str, Slots]: ...

    @abstractmethod
    def load(self, saved: Mapping[str, Slots]) -> None:
        """Take what `exported` gives."""

    def _step(self, groups: Sequence[tuple[Tensors, dict[str, Any]]]) -> None:
        inner = self._inner
        inner.state = {x: self.slots[name] for tensors, _ in groups for name, x in tensors.items()}
        inner.param_groups = [
            inner.defaults | settings | {"params": list(tensors.values())}
            for tensors, settings in groups
        ]
        inner.step()

    def _start(self, tensors: Tensors, *keys: str) -> None:
        for name, tensor in tensors.items():
            for key in keys:
                if key not in self.slots[name]:
                    self.slots[name][key] = torch.zeros_like(tensor)

    def _counter(self, count: int) -> torch.Tensor:
        return torch.tensor(float(count), device=self._device if self._is_fused else "cpu")


class SpecRule(Rule):
    def __init__(self, own: SpecOptimizer, device: torch.device) -> None:
        settings = {name: value for name, value in vars(own.spec).items() if name != "groups"}
        if "betas" in settings:
            settings["betas"] = tuple(map(_rounded, settings["betas"]))
        super().__init__(getattr(torch.optim, own.kind), device, **settings)
        self._own = own

    def update(self, tensors: Tensors) -> None:
        own, rates = self._own, self._own.rates.get_rates()
        groups: dict[tuple[float, float], dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            number, parameter = own.group_of[name], own.named[name]
            decay = own.groups[number].weight_decay * parameter.wd_mult
            groups[rates[number] * parameter.lr_mult, decay][name] = tensor
        if own.kind == "SGD" and self._inner.defaults["momentum"]:
            self._start(tensors, "momentum_buffer")
        self._step([(each, {"lr": lr, "weight_decay": wd}) for (lr, wd), each in groups.items()])

    def exported(self) -> dict[str, Slots]:
        return {
            name: slots | ({"step": int(slots["step"])} if "step" in slots else {})
            for name, slots in self.slots.items()
            if slots
        }

    def load(self, saved: Mapping[str, Slots]) -> None:
        for name, slots in saved.items():
            counted = {"step": self._counter(slots["step"])} if "step" in slots else {}
            self.slots[name] = slots | counted


class GluonRule(Rule):
    """MXNet's optimizer still counts the updates, and gives each parameter's rate and decay."""

    KINDS = (mx.optimizer.SGD, mx.optimizer.NAG, mx.optimizer.Adam)

    def __init__(self, own: NativeOptimizer, device: torch.device) -> None:
        self._own, self._kind = own, type(own.native.optimizer)
        if self._kind not in self.KINDS:
            raise UsageError(
                f'backend="torch" knows the rules of a gluon.Trainer with "sgd", "nag" or "adam", '
                f"not {self._kind.__name__}. Use one of those, or a spec from nt.optim."
            )
        is_sparse = [name for name, p in own.named.items() if p._grad_stype != "default"]
        if is_sparse and getattr(own.native.optimizer, "lazy_update", False):
            raise UsageError(
                f"This gluon.Trainer updates only some rows of {is_sparse[0]}, whose gradient is "
                'sparse, and backend="torch" updates all. Give it lazy_update=False.'
            )
        self._is_adam = self._kind is mx.optimizer.Adam
        super().__init__(torch.optim.Adam if self._is_adam else torch.optim.SGD, device)

    def update(self, tensors: Tensors) -> None:
        trainer, counts = self._own.native, self._own.update_counts()
        optimizer, positions = trainer.optimizer, [self._own.positions[name] for name in tensors]
        optimizer._update_count(positions)
        groups: dict[tuple[float, float, int], dict[str, torch.Tensor]] = defaultdict(dict)
        settings = (optimizer._get_lrs(positions), optimizer._get_wds(positions), positions)
        for (name, tensor), lr, decay, position in zip(tensors.items(), *settings, strict=True):
            groups[lr, decay, counts[position]][name] = tensor
        plans = []
        for (lr, decay, count), each in groups.items():
            decay = self._prepare_gradients(each, trainer._scale, _rounded(decay))
            plan = self._adam(each, lr, count) if self._is_adam else self._sgd(each, lr, decay)
            plans += [] if plan is None else [(each, plan | {"weight_decay": decay})]
        self._step(plans)

    @torch.no_grad()
    def _prepare_gradients(self, tensors: Tensors, scale: float, decay: float) -> float:
        """Rescale and clip, and return the decay that is left to add. Adam clips that too."""
        gradients: Any = [tensor.grad for tensor in tensors.values()]
        if scale != 1:
            torch._foreach_mul_(gradients, _rounded(scale))
        if limit := self._own.native.optimizer.clip_gradient:
            if self._is_adam:
                torch._foreach_add_(gradients, list(tensors.values()), alpha=decay)
                decay = 0.0
            torch._foreach_clamp_min_(gradients, -_rounded(limit))
            torch._foreach_clamp_max_(gradients, _rounded(limit))
        return decay

    def _sgd(self, tensors: Tensors, lr: float, decay: float) -> dict[str, Any] | None:
        momentum, lr = _rounded(self._own.native.optimizer.momentum), _rounded(lr)
        if not momentum:
            return {"lr": lr}
        self._start(tensors, "momentum_buffer")
        if self._kind is mx.optimizer.NAG:
            return self._nag(tensors, lr, decay, momentum)
        # MXNet's buffer holds the rate: buffer = momentum * buffer - lr * gradient, and is added.
        return {"lr": -1.0, "dampening": 1 + lr, "momentum": momentum}

    @torch.no_grad()
    def _nag(self, tensors: Tensors, lr: float, decay: float, momentum: float) -> None:
        weights = list(tensors.values())
        gradients: Any = [tensor.grad for tensor in weights]
        buffers = [self.slots[name]["momentum_buffer"] for name in tensors]
        rate = lr * (1 + momentum)
        torch._foreach_mul_(buffers, momentum)
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_add_(weights, gradients, alpha=-rate)
        torch._foreach_add_(weights, buffers, alpha=momentum)
        torch._foreach_add_(buffers, gradients, alpha=-lr)
        torch._foreach_add_(buffers, weights, alpha=-lr * decay)  # MXNet takes the new weight here.

    def _adam(self, tensors: Tensors, lr: float, count: int) -> dict[str, Any]:
        optimizer = self._own.native.optimizer
        self._start(tensors, "exp_avg", "exp_avg_sq")
        for name in tensors:
            if "step" not in self.slots[name]:
                self.slots[name]["step"] = self._counter(count - 1)
        given = optimizer.beta1, optimizer.beta2
        betas = tuple(map(_rounded, given))
        (first, second), (own_first, own_second) = (
            (1 - beta1**count, math.sqrt(1 - beta2**count)) for beta1, beta2 in (given, betas)
        )
        # MXNet corrects the rate and not epsilon, so undo the corrections that PyTorch will make.
        rate = _rounded(lr * second / first) * own_first / own_second
        return {"lr": rate, "eps": _rounded(optimizer.epsilon) / own_second, "betas": betas}

    def exported(self) -> dict[str, Slots]:
        own, counts = self._own, self._own.update_counts()
        return {
            name: {
                "state": (slots["exp_avg"], slots["exp_avg_sq"])
                if self._is_adam
                else slots.get("momentum_buffer"),
                "step": counts.get(own.positions[name], 0),
                "lr_mult": own.named[name].lr_mult,
            }
            for name, slots in self.slots.items()
        }

    def load(self, saved: Mapping[str, Slots]) -> None:
        keys = ("exp_avg", "exp_avg_sq") if self._is_adam else ("momentum_buffer",)
        for name, slots in saved.items():
            parts = slots["state"] if self._is_adam else [slots["state"]]
            self.slots[name] = {k: x for k, x in zip(keys, parts, strict=True) if x is not None}
