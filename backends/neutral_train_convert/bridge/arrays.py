"""PyTorch's arrays, with random numbers that follow MXNet's seeds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import mxnet as mx
import torch
from numpy.typing import NDArray

from neutral_train.backend.helpers import map_leaves
from neutral_train_convert.bridge.weights import Weights
from neutral_train_mxnet.arrays import from_numpy
from neutral_train_mxnet.backend import MXNetBackend
from neutral_train_torch.arrays import TorchArrays, widen

Result = TypeVar("Result")

_MXNET = MXNetBackend.arrays


def to_host(tensor: torch.Tensor) -> NDArray[Any]:
    """MXNet's CPU has no 16-bit kernels, so those are widened."""
    return (widen(tensor) if tensor.is_floating_point() else tensor).numpy(force=True)


def to_ndarray(tensor: torch.Tensor) -> Any:
    return from_numpy(to_host(tensor), mx.cpu())


def to_ndarrays(tree: Any) -> Any:
    return map_leaves(lambda x: to_ndarray(x) if torch.is_tensor(x) else x, tree)


def to_tensors(tree: Any, device: torch.device) -> Any:
    def convert(leaf: Any) -> Any:
        return torch.from_numpy(leaf.asnumpy()).to(device) if _MXNET.is_array(leaf) else leaf

    return map_leaves(convert, tree)


class BridgeArrays(TorchArrays):
    """As on Gluon, each step gets a seed of its own. So a native run's file resumes exactly too."""

    can_read_random_state = False

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._waiting: int | None = None
        self._follows_the_core = False

    def resolve_device(self, device: object) -> torch.device:
        if isinstance(device, mx.Context):
            device = f"cuda:{device.device_id}" if device.device_type == "gpu" else "cpu"
        return super().resolve_device(device)

    def assign(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        self._weights.take_back()
        super().assign(targets, sources)
        self._weights.note_change()

    @contextmanager
    def no_gradients(self) -> Iterator[None]:
        with torch.no_grad(), mx.autograd.pause():
            yield

    def seed_next_draw(self, seed: int | None) -> None:
        _MXNET.seed_next_draw(seed)
        self._waiting, self._follows_the_core = seed, seed is not None

    def before_a_draw(self) -> None:
        """The first step has no seed from the core, and takes one from MXNet's generator."""
        seed = self._waiting if self._follows_the_core else _MXNET.draw_seed()
        self._waiting, self._follows_the_core = None, True
        if seed is not None:
            torch.manual_seed(seed)

    def initial_seed(self) -> None:  # type: ignore[override]
        return None

    def draw_seed(self) -> int:
        return _MXNET.draw_seed()

    def random_state(self) -> Any:
        return _MXNET.random_state()

    def set_random_state(self, state: Any) -> None:
        _MXNET.set_random_state(state)

    def with_own_rng(self, work: Callable[[], Result]) -> Result:
        return _MXNET.with_own_rng(work)
