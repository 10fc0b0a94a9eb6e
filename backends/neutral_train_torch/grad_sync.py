"""Keeps the ranks' gradients and buffers alike, beside the user's own DistributedDataParallel."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Communicator, GradSync, Model, Optimizer
from neutral_train.backend.helpers import in_buckets
from neutral_train.errors import UsageError
from neutral_train_torch.buckets import Buckets
from neutral_train_torch.loss_terms import has_nested_backward

Value = TypeVar("Value")

_AVERAGING = "averaging the gradients"
_LARGEST_CARRIED_BUFFER = 65_536  # Elements. In a bucket, each of its bytes takes a float.


class TorchGradSync(GradSync):
    def __init__(self, model: Model, optimizers: Sequence[Optimizer], ranks: Communicator) -> None:
        if not dist.is_initialized():
            raise UsageError("PyTorch models need torch.distributed: unset NEUTRAL_TRAIN_ENGINE.")
        self._model, self._optimizers, self._ranks = model, optimizers, ranks
        layers = model.native.modules()
        self._user_ddps = [layer for layer in layers if isinstance(layer, DistributedDataParallel)]
        self.carries_losses = not self._user_ddps
        self.start()

    def users_own(self) -> set[str]:
        held = {id(t) for ddp in self._user_ddps for t in (*ddp.parameters(), *ddp.buffers())}
        return {name for name, value in self._model.state().items() if id(value) in held}

    def start(self) -> None:
        self._layouts: dict[tuple[Any, ...], Buckets] = {}
        self._agreed: tuple[Any, ...] = ()
        self._prepared: Buckets | None = None  # For the last backward pass, if it was ours.
        self._reduces = True  # That pass was an update's last.
        self._num_passes = 0  # Such passes since the last `average`.
        self._is_averaged = False
        self._earlier: dict[torch.Tensor, None] = {}  # Trainable in this window's other passes.
        self._is_nested: bool | None = None

    def _trainable(self) -> list[torch.Tensor]:
        held = (p for optimizer in self._optimizers for p in optimizer.parameters())
        parameters = dict.fromkeys([*self._model.native.parameters(), *held])
        return [p for p in parameters if p.requires_grad and not is_lazy(p)]

    def _to_average(self) -> list[torch.Tensor]:
        """One that has been frozen in mid-window still has a gradient, and will be stepped."""
        now = self._trainable()
        return list(dict.fromkeys([*now, *self._earlier])) if self._earlier else now

    def _buckets(self, parameters: list[torch.Tensor], must_meet: bool = False) -> Buckets | None:
        """A parameter may be unfrozen or created at any time, but only on all ranks at once."""
        key = tuple((id(p), p.requires_grad) for p in parameters)
        if must_meet or (key and key != self._agreed):
            forms = [[list(p.shape), p.is_contiguous()] for p in parameters]
            own = zlib.crc32(repr(forms).encode())
            if len(set(self._ranks.exchange_json(own, "comparing the parameters"))) > 1:
                raise UsageError("The ranks train different parameters. Freeze the same on each.")
            self._agreed = key
        if key and key not in self._layouts:
            self._layouts[key], self._is_nested = Buckets(parameters), None
        return self._layouts.get(key)

    @contextmanager
    def batch_scope(self, ends_window: bool) -> Iterator[None]:
        self._reduces = ends_window
        with ExitStack() as scopes:
            for ddp in () if ends_window else self._user_ddps:
                scopes.enter_context(ddp.no_sync())
            yield

    def prepare_backward(self, losses: Value) -> Value:
        self._num_passes, self._is_averaged = self._num_passes + self._reduces, False
        if not self._reduces:
            self._earlier.update(dict.fromkeys(self._trainable()))
        elif self.carries_losses:
            self._prepared = self._buckets(self._to_average())
            self.overlaps = self._prepared is not None and self._prepared.can_overlap
            if self.overlaps and self._is_nested is None:
                self._is_nested = has_nested_backward(losses)
        return losses

    def start_averaging(self, weight: float) -> None:
        if self._prepared is not None and self.overlaps and not self._is_nested:
            self._prepared.send_during_backward(weight / self._ranks.world_size)

    def finish_backward(self) -> None:
        if self._prepared is not None:
            self._average(self._prepared, 1)
            self._is_averaged = True

    def average(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        if self._is_averaged:
            self._is_averaged, self._num_passes = False, 0
        elif buckets := self._prepared or self._remaining(without):
            self._average(buckets, weight)
        self._reduces, self._num_passes, self._earlier = True, 0, {}

    def _remaining(self, without: Sequence[Optimizer] = ()) -> Buckets | None:
        done = self._averaged_by_the_user() | {p for each in without for p in each.parameters()}
        rest = [p for p in self._to_average() if p not in done]
        return self._buckets(rest, must_meet=bool(rest))

    def _averaged_by_the_user(self) -> set[torch.Tensor]:
        """The user's wrapper reduces once for each forward pass."""
        is_done = self._reduces and self._num_passes <= 1
        return {p for ddp in self._user_ddps for p in ddp.parameters()} if is_done else set()

    def _average(self, buckets: Buckets, weight: float, extra: Any = None) -> torch.Tensor:
        self._prepared, self._earlier = None, {}
        with self._ranks.waiting_for(_AVERAGING):
            return buckets.average(weight / self._ranks.world_size, extra)

    @torch.no_grad()
    def average_with_losses(self, weight: float, losses: Sequence[Any]) -> torch.Tensor:
        buckets, ranks, self._num_passes = self._prepared or self._remaining(), self._ranks, 0
        assert buckets is not None  # There has been a backward pass.
        device, carried, others = buckets.device, list[torch.Tensor](), list[torch.Tensor]()
        for buffer in self._buffers():
            fits = 0 < buffer.numel() <= _LARGEST_CARRIED_BUFFER and buffer.device == device
            fits = fits and buffer.is_contiguous() and buffer.view(-1).stride() == (1,)
            (carried if fits else others).append(buffer)
        rows = torch.zeros(ranks.world_size, len(losses), dtype=torch.float64, device=device)
        for place, loss in zip(rows[ranks.rank], losses, strict=True):
            place.fill_(loss) if isinstance(loss, float) else place.copy_(loss)
        parts = [each.view(-1).view(torch.uint8) for each in (rows, *carried)]
        own = torch.cat(parts)
        if ranks.rank:
            own[len(parts[0]) :] = 0
        received = self._average(buckets, weight, own).split_with_sizes(list(map(len, parts)))
        torch._foreach_copy_(parts, list(received))
        self._broadcast(others)
        return rows

    def share_statistics(self) -> None:
        self._skip_user_buffer_sync()
        self._broadcast(self._buffers())

    def _buffers(self) -> list[torch.Tensor]:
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
        return [buffer for buffer in buffers if buffer.layout is torch.strided]

    @torch.no_grad()
    def _broadcast(self, buffers: list[torch.Tensor]) -> None:
        for bucket in in_buckets((t, (t.dtype, t.device), t.numel()) for t in buffers):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            with self._ranks.waiting_for("sharing the running statistics"):
                dist.broadcast(flat.view(torch.uint8), 0)
            for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                if 0 not in tensor.stride() or tensor.numel() == 1:  # An expanded one is constant.
                    tensor.copy_(part.view(tensor.shape))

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
