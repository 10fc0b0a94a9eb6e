"""A `torch.optim` optimizer in the Optimizer role."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Reading
from neutral_train.backend.helpers import attribute, name_extra_parameters
from neutral_train.errors import UsageError
from neutral_train_torch import transfers
from neutral_train_torch.arrays import as_tensors
from neutral_train_torch.closures import asks_for_closure, needs_closure, step_with_closure
from neutral_train_torch.gradients import TorchGradients
from neutral_train_torch.optimizer_state import OptimizerState
from neutral_train_torch.rates import TorchRates


class TorchOptimizer(TorchGradients):
    native: torch.optim.Optimizer
    skips_on_device = True

    def __init__(self, native: torch.optim.Optimizer, module: torch.nn.Module) -> None:
        self.rates = TorchRates(native)
        self.native = native
        self.kind = type(native).__name__
        self._module = module
        for group in native.param_groups:
            if group.get("fused") and not all(map(_fills_its_memory, group["params"])):
                group["fused"] = False
        self._state = OptimizerState(native)
        self._needs_closure = needs_closure(native)
        self.takes_closure = self._needs_closure is not False
        self._index_parameters()
        if len(self._outside) == len(self._named):
            raise UsageError(
                "None of the optimizer's parameters belongs to the model. Build the optimizer "
                "from model.parameters(), after any copy or replacement of the model."
            )

    def _index_parameters(self) -> None:
        """Name the optimizer's parameters, in the model's order so that norms sum alike."""
        held = [p for group in self.native.param_groups for p in group["params"]]
        remaining = dict.fromkeys(held)
        self._named: dict[str, torch.Tensor] = {}
        for name, parameter in self._module.named_parameters():
            if parameter in remaining:
                self._named[name] = parameter
                del remaining[parameter]
        self._outside = name_extra_parameters(remaining)
        self._named.update(self._outside)
        self._num_groups = len(self.native.param_groups)

    def _parameters(self) -> dict[str, torch.Tensor]:
        if len(self.native.param_groups) != self._num_groups:
            self._index_parameters()
        return self._named

    def _of_the_model(self) -> Iterable[torch.Tensor]:
        return self._module.parameters()

    def step(self) -> None:
        if self.kind == "SGD" and len(self.native.state) < len(self._named):
            self._start_momentum()
        self.native.step()

    def may_step_unread(self) -> bool:
        """These three skip a step by themselves, when they are fused and `found_inf` is set."""
        kinds, native = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW), self.native
        devices = {each.device for each in (*self.parameters(), *self._module.buffers())}
        return (
            type(native) in kinds
            and len(devices) == 1
            and devices.pop().type in transfers.DEVICE_TYPES
            and all(group["fused"] for group in native.param_groups)
        )

    def step_unread(
        self,
        scalars: Sequence[torch.Tensor],
        checked: Sequence[torch.Tensor],
        statistics: Any,
        max_norm: float,
        max_value: float,
    ) -> Callable[[], Reading] | None:
        if not self._is_in_full_swing([*scalars, *checked]):
            return None
        is_bad, wait = self._check_on_device(scalars, checked, statistics.watched(), max_norm)
        if max_value:
            self.clip_by_value(max_value)
        with attribute(self.native, "found_inf", is_bad.float()):
            self.native.step()
        statistics.restore_if(is_bad)
        return wait

    def _is_in_full_swing(self, losses: Sequence[torch.Tensor]) -> bool:
        """A first step makes its state even if it is skipped, and SGD's would be uninitialised."""
        state, device = self.native.state, None
        for group in self.native.param_groups:
            needs_state = group.get("momentum", True)
            for parameter in (p for p in group["params"] if p.grad is not None):
                if not group["fused"] or (needs_state and not state.get(parameter)):
                    return False
                device = parameter.device
        return device is not None and all(loss.device == device for loss in losses)

    def step_with_closure(self, loss: float, evaluate: Callable[[], float]) -> None:
        if self._needs_closure is None:
            try:
                self.step()
            except Exception as error:
                if not asks_for_closure(error):
                    raise
                self._needs_closure = True
            else:
                self.takes_closure = False
        if self._needs_closure:
            step_with_closure(self, loss, evaluate)

    def _start_momentum(self) -> None:
        """Fused SGD refuses a parameter whose first gradient comes later than the others'."""
        state = self.native.state
        for group in self.native.param_groups:
            if group.get("fused") and group["momentum"] and not group["dampening"]:
                for parameter in group["params"]:
                    if parameter.grad is not None and parameter not in state:
                        state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def state(self) -> dict[str, Any]:
        return self._state.read(self._parameters()) | {"outside": self._outside}

    def adam_betas(self) -> Sequence[float] | None:
        return self.native.defaults.get("betas")

    def from_portable_state(self, slots: dict[str, Any], rate: float, step: int) -> dict[str, Any]:
        counted = {
            name: own | ({"step": np.array(own["step"], np.float32)} if "step" in own else {})
            for name, own in slots.items()
        }
        return super().from_portable_state(counted, rate, step)

    def state_names(self) -> set[str]:
        return set(self._parameters())

    def load_state(self, state: Mapping[str, Any]) -> None:
        named, state = self._parameters(), as_tensors(dict(state))
        self._state.load(named, state)
        with torch.no_grad():
            for name, values in state["outside"].items():
                named[name].copy_(values)


def _fills_its_memory(parameter: torch.Tensor) -> bool:
    """Fused kernels ignore strides, and would update the wrong elements of a slice."""
    if is_lazy(parameter) or parameter.layout is not torch.strided:
        return True
    by_stride = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    return parameter.detach().permute(by_stride).is_contiguous()
