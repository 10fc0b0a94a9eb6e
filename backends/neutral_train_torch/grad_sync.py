"""DistributedDataParallel, and averaging for the gradients that it cannot take."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Communicator, GradSync, Model, Optimizer
from neutral_train.backend.helpers import in_buckets
from neutral_train.errors import UsageError
from neutral_train_torch.loss_terms import has_nested_backward

Value = TypeVar("Value")

# The weights are alike already, and copying them would spoil a forward pass that has been made.
_CAN_SKIP_COPY = "init_sync" in inspect.signature(DistributedDataParallel).parameters
_NO_COPY: dict[str, Any] = {"init_sync": False} if _CAN_SKIP_COPY else {}


class _Loss(nn.Module):
    """What gets wrapped: the parameters, and a loss that is computed already.

    So the user's model keeps its attributes and names, and the loss function may use parameters.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)
        # Without one that is never used, PyTorch warns against looking for unused parameters.
        self.unused = nn.Parameter(parameters[0].new_zeros(1))

    def forward(self, losses: Value) -> Value:
        return losses


class TorchGradSync(GradSync):
    def __init__(self, model: Model, optimizers: Sequence[Optimizer], ranks: Communicator) -> None:
        if not dist.is_initialized():
            raise UsageError("PyTorch models need torch.distributed: unset NEUTRAL_TRAIN_ENGINE.")
        layers = list(model.native.modules())
        if any("fsdp" in kind.__module__ for layer in layers for kind in type(layer).__mro__):
            raise UsageError("Sharded models (FSDP) are not supported: pass the plain model.")
        self._model, self._optimizers, self._ranks = model, optimizers, ranks
        self._user_ddps = [layer for layer in layers if isinstance(layer, DistributedDataParallel)]
        self._can_wrap = not self._user_ddps
        self.start()

    def users_own(self) -> set[str]:
        held = {id(t) for ddp in self._user_ddps for t in (*ddp.parameters(), *ddp.buffers())}
        return {name for name, value in self._model.state().items() if id(value) in held}

    def start(self) -> None:
        self._ddp: DistributedDataParallel | None = None
        self._wrapped: Sequence[torch.Tensor] = []
        self._reduces = True  # The last backward went through DistributedDataParallel's reduction.
        self._num_passes = 0  # Backward passes that have reduced since the last `average`.
        self._sparse = {
            layer.weight
            for layer in self._model.native.modules()
            if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.sparse
        }

    def _trainable(self) -> list[torch.Tensor]:
        held = (p for optimizer in self._optimizers for p in optimizer.parameters())
        parameters = dict.fromkeys([*self._model.native.parameters(), *held])
        return [p for p in parameters if p.requires_grad and not is_lazy(p)]

    def _rewrap_if_changed(self) -> None:
        """A parameter that is unfrozen or created after wrapping would never be reduced."""
        wanted = [p for p in self._trainable() if isinstance(p, nn.Parameter)]
        wanted = [p for p in wanted if p not in self._sparse and p.device == wanted[0].device]
        if list(map(id, wanted)) == list(map(id, self._wrapped)):
            return
        shapes = self._ranks.exchange([p.shape for p in wanted], "wrapping the model")
        if any(theirs != shapes[0] for theirs in shapes):
            raise UsageError("The ranks train different parameters. Freeze the same on each.")
        self._ddp, self._wrapped, self._has_seen_the_graph = None, wanted, False
        if wanted:
            # Looking for unused parameters also keeps the buckets, and so the order of each sum,
            # the same at every step. An exact resume needs that.
            self._ddp = DistributedDataParallel(
                _Loss(wanted), find_unused_parameters=True, **_NO_COPY
            )

    @contextmanager
    def batch_scope(self, ends_window: bool) -> Iterator[None]:
        if self._can_wrap and self._reduces:  # Never inside a window: it tracks what was used.
            self._rewrap_if_changed()
        self._reduces = ends_window
        with ExitStack() as scopes:
            for ddp in () if ends_window else filter(None, (*self._user_ddps, self._ddp)):
                scopes.enter_context(ddp.no_sync())
            yield

    def prepare_backward(self, losses: Value) -> Value:
        if self._ddp is not None and not self._has_seen_the_graph and has_nested_backward(losses):
            self._ddp, self._wrapped, self._can_wrap = None, (), False
        self._has_seen_the_graph, self._num_passes = True, self._num_passes + self._reduces
        return losses if self._ddp is None else cast(Value, self._ddp(losses))

    def average(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        done = {p for optimizer in without for p in optimizer.parameters()}
        if self._reduces:
            if self._num_passes <= 1:  # The user's wrapper reduces once for each forward pass.
                done.update(p for ddp in self._user_ddps for p in ddp.parameters())
            done.update(self._wrapped if self._num_passes else ())
        self._reduces, self._num_passes = True, 0
        if rest := [p for p in self._trainable() if p not in done]:
            self._average(rest, weight / self._ranks.world_size)

    def _average(self, parameters: list[torch.Tensor], share: float) -> None:
        own = {n: p.grad.is_sparse for n, p in enumerate(parameters) if p.grad is not None}
        everyone = self._ranks.exchange(own, "averaging the gradients")
        is_sparse = {n: sparse for theirs in everyone for n, sparse in theirs.items()}
        reached = [parameters[n] for n in sorted(is_sparse)]
        dense = {p: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in reached}
        with self._ranks.waiting_for("averaging the gradients"):
            _in_flat_buckets(list(dense.values()), lambda flat: dist.all_reduce(flat.mul_(share)))
        for n, sparse in is_sparse.items():
            parameter = parameters[n]
            parameter.grad = dense[parameter].to_sparse(1) if sparse else dense[parameter]

    def share_statistics(self) -> None:
        # A buffer that is not saved may be a cache, whose size follows each rank's own inputs.
        buffers = {
            buffer: None
            for layer in self._model.native.modules()
            for name, buffer in layer._buffers.items()
            if buffer is not None
            and not is_lazy(buffer)
            and name not in getattr(layer, "_non_persistent_buffers_set", ())
        }
        for ddp in self._user_ddps:
            if not getattr(ddp, "forward_sync_buffers", ddp.broadcast_buffers):
                own = set(ddp.buffers())
                buffers = {buffer: None for buffer in buffers if buffer not in own}
        self._skip_user_buffer_sync()
        if dense := [buffer for buffer in buffers if buffer.layout is torch.strided]:
            with self._ranks.waiting_for("sharing the running statistics"):
                _in_flat_buckets(dense, lambda flat: dist.broadcast(flat.view(torch.uint8), 0))

    def _skip_user_buffer_sync(self) -> None:
        """The buffers are alike already, and a forward on one rank would wait for the others."""
        for ddp in self._user_ddps:
            ddp.require_forward_param_sync = False

    @contextmanager
    def before_each_step(self, callback: Callable[[], None]) -> Iterator[None]:
        self._skip_user_buffer_sync()
        with ExitStack() as hooks:
            for optimizer in self._optimizers:
                hooks.enter_context(optimizer.native.register_step_pre_hook(lambda *_: callback()))
            yield


@torch.no_grad()
def _in_flat_buckets(tensors: list[torch.Tensor], collective: Callable[[Any], Any]) -> None:
    for bucket in in_buckets((t, (t.dtype, t.device), t.numel()) for t in tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            if 0 not in tensor.stride() or tensor.numel() == 1:  # An expanded one is a constant.
                tensor.copy_(part.view(tensor.shape))
