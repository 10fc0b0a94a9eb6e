"""Averages gradients in flat buckets. Their order is fixed, so each sum has the same bits.

The last bucket has a tail. It says which gradients each rank has, and may carry other values.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from neutral_train.backend.helpers import in_buckets
from neutral_train.errors import UsageError
from neutral_train_torch.transport import wait_for


class Buckets:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        # Backward reaches the last layers first.
        kinds = ((p, (p.dtype, p.device), p.numel()) for p in reversed(parameters))
        self._buckets = in_buckets(kinds)
        self._parameters = [p for bucket in self._buckets for p in bucket]
        self._orders = {p: order for p in parameters if (order := _memory_order(p))}
        self.device = self._parameters[-1].device
        are_alike = all(p.requires_grad and p.device == self.device for p in parameters)
        self.can_overlap = len(self._buckets) > 1 and are_alike
        self._sent: list[tuple[torch.Tensor, Any]] = []
        self._nodes: list[list[Any]] = []
        self._share: float | None = None  # While a backward pass sends them.
        self._awaited: list[set[Any]] | None = None

    def send_during_backward(self, share: float) -> None:
        if not self._nodes:  # A hook lasts as long as its node, which is held here alone.
            edge = torch.autograd.graph.get_gradient_edge
            self._nodes = [[edge(p).node for p in bucket] for bucket in self._buckets[:-1]]
            for number, nodes in enumerate(self._nodes):
                for node in nodes:
                    node.register_hook(partial(_on_gradient, weakref.ref(self), number, id(node)))
        self._share, self._awaited, self._sent = share, None, []

    def _arrive(self, number: int, node: int) -> None:
        if self._share is None:
            return
        if self._awaited is None:
            will_run = torch._C._will_engine_execute_node
            self._awaited = [
                {id(each) for each in nodes if will_run(each)} for nodes in self._nodes
            ]
        if number < len(self._sent):
            raise UsageError(
                "A gradient changed after it was sent to the other ranks, as it does in a backward "
                "pass inside another. Call checkpoint with use_reentrant=False."
            )
        self._awaited[number].discard(node)
        while len(self._sent) < len(self._nodes) and not self._awaited[len(self._sent)]:
            self._send(self._share)

    @torch.no_grad()
    def _send(self, share: float, *tail: torch.Tensor) -> None:
        parts = [self._flat_gradient(p) for p in self._buckets[len(self._sent)]]
        flat = torch.cat([*parts, *tail])
        flat[: len(flat) - sum(map(len, tail))].mul_(share)
        self._sent.append((flat, dist.all_reduce(flat, async_op=True)))

    def _flat_gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        if (gradient := parameter.grad) is None:
            return parameter.new_zeros(parameter.numel())
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        order = self._orders.get(parameter)
        return (gradient.permute(order) if order else gradient).reshape(-1)

    @torch.no_grad()
    def average(self, share: float, extra: torch.Tensor | None = None) -> torch.Tensor:
        """Give each parameter the sum of `share` times each rank's gradient.

        `extra` is bytes, each of which is 0 on all ranks but one. Their sum is returned. Any float
        type holds a byte exactly.
        """
        try:
            while len(self._sent) < len(self._buckets) - 1:
                self._send(share)
            like, gradients = self._parameters[-1], [p.grad for p in self._parameters]
            is_dense = [g is not None and not g.is_sparse for g in gradients]
            marks = _marks(is_dense, [g is not None for g in gradients], like)
            self._send(share, marks, *([] if extra is None else [extra.to(like.dtype)]))
            del gradients
            for flat, work in self._sent:
                wait_for(work) if flat.is_cpu else work.wait()  # That only orders the streams.
            flats = [flat for flat, _ in self._sent]
        finally:
            self._share, self._sent = None, []
        tail = flats[-1][sum(p.numel() for p in self._buckets[-1]) :].real
        counts = [] if all(is_dense) else tail[: len(marks)].tolist()  # Only then is it read.
        self._hand_out(flats, counts)
        return tail[len(marks) :].to(torch.uint8)

    def _hand_out(self, flats: list[torch.Tensor], counts: list[float]) -> None:
        for flat, bucket in zip(flats, self._buckets, strict=True):
            sizes = [p.numel() for p in bucket]
            for parameter, part in zip(
                bucket, flat[: sum(sizes)].split_with_sizes(sizes), strict=True
            ):
                if order := self._orders.get(parameter):  # Fused kernels ignore strides.
                    shaped = part.view([parameter.shape[axis] for axis in order])
                    parameter.grad = shaped.permute(
                        sorted(range(len(order)), key=order.__getitem__)
                    )
                else:
                    parameter.grad = part.view(parameter.shape)
        halves = counts[: len(self._parameters)], counts[len(self._parameters) :]
        for parameter, is_dense, is_reached in zip(self._parameters, *halves, strict=False):
            if not is_dense and parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1) if is_reached else None


def _marks(is_dense: list[bool], is_reached: list[bool], like: torch.Tensor) -> torch.Tensor:
    """A copy from the host would wait for the device."""
    if all(is_dense):
        return like.new_ones(2 * len(is_dense))
    return like.new_tensor([*is_dense, *is_reached])


def _memory_order(parameter: torch.Tensor) -> list[int]:
    """Its axes from the outermost in, unless that is their own order."""
    if parameter.is_contiguous():
        return []
    return sorted(range(parameter.ndim), key=parameter.stride, reverse=True)


def _on_gradient(owner: "weakref.ref[Buckets]", number: int, node: int, *_: Any) -> None:
    if (buckets := owner()) is not None:
        buckets._arrive(number, node)
