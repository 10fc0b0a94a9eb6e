"""The roles for a model that the user has sharded with `fully_shard`."""

import math
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from neutral_train.backend.contracts import Reading, Shard
from neutral_train.backend.helpers import map_leaves
from neutral_train.errors import UsageError
from neutral_train_torch import dtensors
from neutral_train_torch.arrays import as_tensors
from neutral_train_torch.grad_sync import TorchGradSync
from neutral_train_torch.gradients import read_numbers
from neutral_train_torch.loss_terms import leaves_behind
from neutral_train_torch.model import TorchModel
from neutral_train_torch.optimizer import TorchOptimizer


def fsdp_modules(module: nn.Module) -> list[Any]:
    """The outermost comes first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import.
    kind = getattr(fsdp, "FSDPModule", ())
    return [layer for layer in module.modules() if isinstance(layer, kind)] if fsdp else []


def refuse_other_parallelism(module: nn.Module) -> None:
    if any(type(layer).__name__ == "FullyShardedDataParallel" for layer in module.modules()):
        raise UsageError(
            "FullyShardedDataParallel is not supported. Shard the model with "
            "torch.distributed.fsdp.fully_shard."
        )
    is_sharded = bool(fsdp_modules(module))
    for name, parameter in module.named_parameters():
        if dtensors.is_dtensor(parameter):
            kinds = [type(each).__name__ for each in parameter.placements]  # type: ignore[attr-defined]
            spans_all = parameter.device_mesh.size() == dist.get_world_size()  # type: ignore[attr-defined]
            if not (is_sharded and spans_all and kinds in (["Shard"], ["Replicate", "Shard"])):
                raise UsageError(
                    f"{name} is split in a way that is not supported, such as tensor parallelism. "
                    "Use fully_shard alone, on a mesh of all ranks."
                )


def _own_part(like: Any, value: Any) -> Any:
    """A whole array is cut as `like` is. A part must have been cut in that way."""
    if isinstance(value, Shard):
        if not dtensors.is_split(like) or value.region != dtensors.region_of(like):
            raise UsageError("Two weights that the file ties are sharded differently here.")
    elif dtensors.is_dtensor(like) and isinstance(value, np.ndarray) and value.shape == like.shape:
        return Shard(value[(region := dtensors.region_of(like))], region, like)
    return value


class ShardedModel(TorchModel):
    def __init__(self, native: nn.Module) -> None:
        super().__init__(native)
        self._reshard()
        self.is_sharded = dist.get_world_size() > 1

    def _reshard(self) -> None:
        """The outermost module keeps its gathered weights until a backward pass."""
        for layer in fsdp_modules(self.native):
            layer.reshard()

    def start_training(self) -> None:
        for layer in fsdp_modules(self.native):  # An earlier run may have failed in a pass.
            if layer._get_fsdp_state()._is_root and hasattr(layer, "reset_iter_state"):
                layer.reset_iter_state()
        self._reshard()
        super().start_training()

    def run_scope(self) -> AbstractContextManager[object]:
        """After a hook's own call of the model, its next change must reach the real weights."""
        return self.unwrapped.register_forward_hook(
            lambda *_: None if torch.is_grad_enabled() else self._reshard()
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        try:
            with super().evaluating():
                yield
        finally:
            self._reshard()

    def before_each_forward(self, callback: Callable[..., None]) -> AbstractContextManager[object]:
        return self.unwrapped.register_forward_pre_hook(
            lambda _, args, kwargs: callback(*args, **kwargs), prepend=True, with_kwargs=True
        )

    def load_state(self, state: Mapping[str, Any]) -> None:
        own = self.state()
        if any(getattr(own.get(name), "is_meta", False) for name in state):
            raise UsageError(
                "The model is on the meta device. Call its to_empty(device=...) first."
            )
        super().load_state({name: _own_part(own.get(name), each) for name, each in state.items()})


class ShardedOptimizer(TorchOptimizer):
    def __init__(self, native: torch.optim.Optimizer, module: nn.Module) -> None:
        held = {p for group in native.param_groups for p in group["params"]}
        own = set(module.parameters())
        replaced = {p.shape for p in own - held if dtensors.is_dtensor(p)}
        if any(p.shape in replaced for p in held - own):
            raise UsageError(
                "The optimizer holds weights that sharding has replaced. Build it after "
                "fully_shard, and before the model's first call."
            )
        super().__init__(native, module)

    def _gradients(self) -> list[torch.Tensor]:
        return list(map(dtensors.local, super()._gradients()))

    def _reached_by(self, loss: torch.Tensor) -> set[torch.Tensor]:
        return super()._reached_by(loss) | leaves_behind(loss)  # The gathered weights.

    def read(
        self, scalars: Sequence[torch.Tensor], watched: Mapping[str, torch.Tensor], clipping: bool
    ) -> Reading:
        reached = {name: p for name, p in self._parameters().items() if p.grad is not None}
        norms = self._norms(self._gradients(), watched, clipping=False)
        numbers = read_numbers([*scalars, *norms])
        values, sizes = numbers[: len(scalars)], numbers[len(scalars) :]
        self._norm_type = norms[0].dtype if reached else self._norm_type
        copies = (
            dtensors.num_copies(p) if dtensors.is_dtensor(p) else dist.get_world_size()
            for p in reached.values()
        )
        norm = math.hypot(*(size / math.sqrt(n) for n, size in zip(copies, sizes, strict=False)))
        reading = Reading.from_norms(values, norm, sizes, reached, watched)
        return reading._replace(reached=zlib.crc32(" ".join(reached).encode()))

    def may_step_unread(self) -> bool:
        return False  # Each rank sees only its part of the gradients.

    def load_state(self, state: Mapping[str, Any]) -> None:
        named = self._parameters()
        own = {
            name: {key: _own_part(named[name], slot) for key, slot in slots.items()}
            for name, slots in state["parameters"].items()
        }
        # A part is this rank's own copy already, and a second would double the peak of a load.
        parts = map_leaves(lambda x: as_tensors(x, False) if isinstance(x, Shard) else x, own)
        super().load_state({**state, "parameters": parts})


class ShardedGradSync(TorchGradSync):
    """FSDP averages what it has sharded. This averages the rest."""

    def start(self) -> None:
        super().start()
        self.carries_losses = False
        parameters: list[Any] = list(self._model.native.parameters())
        self._whole = [p for p in parameters if not dtensors.is_dtensor(p)]
        for p in (p for p in parameters if dtensors.is_dtensor(p) and dtensors.num_copies(p) > 1):
            group = p.device_mesh.get_group(0)  # Replicas that were seeded apart would stay apart.
            with self._ranks.waiting_for("sharing the weights"):
                dist.broadcast(dtensors.local(p).detach(), dist.get_global_rank(group, 0), group)

    def users_own(self) -> set[str]:
        return {name for name, each in self._model.state().items() if dtensors.is_dtensor(each)}

    def _trainable(self) -> list[torch.Tensor]:
        held = (p for optimizer in self._optimizers for p in optimizer.parameters())
        parameters = dict.fromkeys([*self._whole, *held])
        return [p for p in parameters if p.requires_grad and not dtensors.is_dtensor(p)]
