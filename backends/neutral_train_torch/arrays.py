"""Tensors, devices and random numbers."""

import gc
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
import torch
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from neutral_train.backend.contracts import Arrays, Shard
from neutral_train.backend.helpers import map_leaves, parse_device
from neutral_train.errors import UsageError
from neutral_train_torch import dtensors, transfers
from neutral_train_torch.loss_terms import is_further_term

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
# Asked once, as each step reads the generators.
_BUILT = (
    ("", torch.cuda, torch.backends.cuda.is_built()),
    ("xpu:", torch.xpu, torch.xpu._is_compiled()),
)
_ACCELERATORS = [(prefix, module) for prefix, module, is_built in _BUILT if is_built]
_HAS_MPS = torch.backends.mps.is_available()


def widen(array: torch.Tensor) -> torch.Tensor:
    """Return `array` in float32, unless it is in float64."""
    return array if array.dtype in (torch.float32, torch.float64) else array.float()


def _whole(array: torch.Tensor) -> torch.Tensor:
    if dtensors.is_split(array):
        raise UsageError(
            "This rank holds only a part of a sharded array. Call its full_tensor() on every rank, "
            "or load a checkpoint into a plain model."
        )
    return cast(torch.Tensor, dtensors.local(array))


def _view(values: NDArray[Any]) -> torch.Tensor:
    """Share the memory of `values`, where a tensor can."""
    values = np.require(values, requirements=["C", "W", "A"])
    if values.dtype == bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def as_tensors(tree: Any, copy: bool = True) -> Any:
    """Turn the NumPy arrays in `tree` into tensors. Without `copy`, they may share memory."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Shard):
            return dtensors.sharded_like(leaf.like, convert(leaf.values))
        if not isinstance(leaf, np.ndarray):
            return leaf
        return _view(leaf).clone() if copy else _view(leaf)

    return map_leaves(convert, tree)


class TorchArrays(Arrays):
    has_bfloat16 = True

    widen = staticmethod(widen)
    local = staticmethod(dtensors.local)
    is_further_term = staticmethod(is_further_term)

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def resolve_device(self, device: object) -> torch.device:
        if isinstance(device, torch.device) and device.type not in ("cpu", "cuda"):
            return device
        if str(device).partition(":")[0] in ("meta", "mps", "xpu"):
            return torch.device(str(device))
        is_gpu, index = parse_device(device, torch.cuda.device_count())
        if not is_gpu:
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device() if index is None else index)

    def device_of(self, array: torch.Tensor) -> torch.device:
        return array.device

    def move(self, array: torch.Tensor, device: torch.device) -> torch.Tensor:
        if array.device == device:
            return array
        return array.to(device, non_blocking=device.type == "cuda")

    def send(self, array: torch.Tensor, device: torch.device) -> torch.Tensor:
        if device.type == "cuda" and type(array) is torch.Tensor and array.is_cpu:
            is_plain = not (array.requires_grad or array.is_nested or array.is_quantized)
            if is_plain and array.layout is torch.strided and array.numel():
                return transfers.send(array, device)
        return self.move(array, device)

    def sends_ahead(self, device: torch.device) -> bool:
        return device.type in transfers.DEVICE_TYPES

    def from_numpy(self, values: NDArray[Any], device: torch.device) -> torch.Tensor:
        # The copy keeps an in-place layer from changing the user's data.
        return self.move(_view(np.array(values, order="C")), device)

    def to_numpy(self, array: torch.Tensor) -> NDArray[Any]:
        array = _whole(array)
        if array.layout is not torch.strided:
            array = array.to_dense()
        if array.is_floating_point() and array.dtype not in _NUMPY_FLOATS:
            array = array.float()
        return array.numpy(force=True)

    def to_numpy_briefly(self, array: torch.Tensor) -> NDArray[Any]:
        array = _whole(array)
        if array.dtype is torch.bfloat16 and array.layout is torch.strided:
            bits = self.to_numpy(array.detach().resolve_neg().view(torch.int16))
            return np.asarray(bits.view(bfloat16))
        return self.to_numpy(array)

    def region_of(self, array: torch.Tensor) -> tuple[slice, ...] | None:
        return dtensors.region_of(array) if dtensors.is_split(array) else None

    def from_shard(self, shard: Shard) -> Any:
        return as_tensors(shard)

    def identity(self, array: torch.Tensor) -> Hashable:
        # `state_dict()` and `a.data = b.data` give several tensors on one memory.
        is_plain = type(array) in (torch.Tensor, torch.nn.Parameter)
        if not (is_plain and array.layout is torch.strided and array.data_ptr()):
            return id(array)
        form = array.dtype, array.shape, array.stride(), array.is_conj(), array.is_neg()
        return array.device, array.data_ptr(), form

    def mean(self, array: torch.Tensor) -> torch.Tensor:
        array = widen(array)
        return array.mean() if array.ndim else array

    def is_float(self, array: torch.Tensor) -> bool:
        return array.is_floating_point()

    def copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach().clone()

    def assign(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        with torch.no_grad():
            for target, source in zip(targets, sources, strict=True):
                dtensors.local(target).copy_(dtensors.local(source))

    def move_towards(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], by: float
    ) -> None:
        with torch.no_grad():
            targets = list(map(dtensors.local, targets))
            pairs = zip(targets, map(dtensors.local, sources), strict=True)
            torch._foreach_lerp_(targets, [source.to(like) for like, source in pairs], by)

    def no_gradients(self) -> AbstractContextManager[object]:
        return torch.no_grad()

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def seed_host(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def random_state(self) -> dict[str, NDArray[np.uint8]]:
        state = {"cpu": torch.default_generator.get_state().numpy()}
        for prefix, module in _ACCELERATORS:
            if module.is_initialized():
                for n, each in enumerate(module.get_rng_state_all()):
                    state[f"{prefix}{n}"] = each.numpy()
        if _HAS_MPS:
            state["mps:0"] = torch.mps.get_rng_state().numpy()
        return state

    def set_random_state(self, state: dict[str, NDArray[np.uint8]]) -> None:
        for place, values in state.items():
            if place == "cpu":
                torch.set_rng_state(torch.tensor(values))
                continue
            kind, _, index = place.rpartition(":")
            module = getattr(torch, kind or "cuda")  # A bare index is CUDA's.
            if int(index) < module.device_count():
                module.set_rng_state(torch.tensor(values), int(index))

    def use_deterministic_kernels(self) -> None:
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.use_deterministic_algorithms(True, warn_only=True)

    def prepare_worker(self) -> None:
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork.

    def peak_memory(self, device: torch.device) -> int | None:
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None

    def memory_in_use(self) -> dict[str, tuple[int, int | None]]:
        # The CPU's allocator keeps no count. `type`, because `isinstance` wakes lazy objects.
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        plain = [t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter)]
        plain += [t.grad for t in plain if t.is_leaf and t.grad is not None]
        storages = [t.untyped_storage() for t in plain if t.is_cpu and t.layout is torch.strided]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        in_use: dict[str, tuple[int, int | None]] = {"cpu": (sum(sizes.values()), None)}
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            counts = torch.cuda.memory_allocated(index), torch.cuda.memory_reserved(index)
            in_use[f"cuda:{index}"] = counts
        return in_use

    def is_out_of_memory(self, error: BaseException) -> bool:
        # The CPU's allocator and CUDA's libraries raise a plain RuntimeError.
        signs = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "not enough memory")
        return isinstance(error, torch.cuda.OutOfMemoryError) or (
            isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
        )

    def release_memory(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
