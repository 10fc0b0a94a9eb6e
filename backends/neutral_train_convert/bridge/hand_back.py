"""Runs Gluon code in MXNet in the middle of PyTorch's step, and hands its gradients back."""

import contextvars
from collections.abc import Sequence
from typing import Any

import torch
from mxnet import autograd

from neutral_train.backend.helpers import map_leaves
from neutral_train_convert.bridge.arrays import to_ndarray, to_tensors
from neutral_train_convert.bridge.tracing import arrays_in, filled, outline
from neutral_train_convert.bridge.weights import Link, Weights
from neutral_train_mxnet.loss_terms import recorded
from neutral_train_mxnet.numpy_mode import current_mode, mode


def needs_a_gradient(array: Any) -> bool:
    """MXNet records every operator. It names "var" the inputs that have a gradient attached."""
    graph = recorded(array)
    return graph is not None and any(name.startswith("var") for name in graph.list_inputs())


class Detour:
    """One stretch in MXNet: `enter` with tensors, as often as needed, and `leave` once."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._leaves: list[tuple[torch.Tensor, Any]] = []
        weights.take_back()

    def enter(self, tree: Any) -> Any:
        return map_leaves(self._entered, tree)

    def _entered(self, leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return leaf
        array = to_ndarray(leaf)
        if leaf.requires_grad:
            array.attach_grad()
            self._leaves.append((leaf, array))
        return array

    def leave(self, tree: Any) -> Any:
        """Return `tree` in tensors, whose gradients reach those that came in, and any weights."""
        if not (torch.is_grad_enabled() and autograd.is_recording()):
            return to_tensors(tree, self._weights.device)
        links = [link for link in self._weights.links.values() if link.was_recorded]
        way_back = _WayBack(arrays_in(tree), self._leaves, links, self._weights.device)
        sources = [*(tensor for tensor, _ in self._leaves), *(link.tensor for link in links)]
        return filled(outline(tree), _InMXNet.apply(way_back, *sources))  # type: ignore[no-untyped-call]


class _WayBack:
    def __init__(
        self,
        results: list[Any],
        leaves: list[tuple[torch.Tensor, Any]],
        links: list[Link],
        device: torch.device,
    ) -> None:
        self.results, self.device = results, device
        self._arrays, self._links = [array for _, array in leaves], links
        # On a GPU, PyTorch's backward pass runs on a thread of its own.
        self._context, self._mode = contextvars.copy_context(), current_mode()

    def gradients(self, of_results: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        with mode(*self._mode):
            return self._context.run(self._gradients, of_results)

    def _gradients(self, of_results: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        pairs = [(y, g) for y, g in zip(self.results, of_results, strict=True) if g is not None]
        for link in self._links:
            link.before_mxnets_backward()
        autograd.backward([y for y, _ in pairs], [to_ndarray(g) for _, g in pairs])
        found = [array.grad if array._fresh_grad else None for array in self._arrays]
        found += [link.mxnets_gradient() for link in self._links]
        return list(to_tensors(found, self.device))


class _InMXNet(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, way_back: _WayBack, *sources: torch.Tensor) -> Any:
        context.way_back = way_back
        context.set_materialize_grads(False)
        tensors = to_tensors(way_back.results, way_back.device)
        pairs = zip(tensors, way_back.results, strict=True)
        context.mark_non_differentiable(*(x for x, array in pairs if recorded(array) is None))
        return tuple(tensors)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        return None, *context.way_back.gradients(gradients)
