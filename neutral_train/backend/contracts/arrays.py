"""The role that handles arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from numpy.typing import NDArray

from neutral_train.backend.devices import parse_device

Array = Any  # A native array.
Device = Any  # A native device.
Shape = tuple[int, ...]
Result = TypeVar("Result")


class Shard:
    """This rank's part of a sharded array. It stands wherever the whole would be a NumPy array.

    Args:
        values: That part.
        region: Where it lies in the whole.
        like: A native array that is sharded in the same way.
    """

    def __init__(self, values: NDArray[Any], region: tuple[slice, ...], like: Array) -> None:
        self.values, self.region, self.like = values, region, like
        self.shape, self.dtype = tuple(like.shape), values.dtype

    def copy(self) -> "Shard":
        """Return one with values of its own."""
        return Shard(self.values.copy(), self.region, self.like)


class Arrays(ABC):
    """Recognises, places and converts arrays, and owns the framework's random numbers.

    Attributes:
        can_read_random_state: If False, the core derives a seed for each step instead of saving the
            generators' state.
        has_bfloat16: If True, `from_numpy` and each `load_state` are also given NumPy arrays of
            `ml_dtypes.bfloat16`. Else those are widened to float32 first.
    """

    can_read_random_state = True
    has_bfloat16 = False

    @abstractmethod
    def is_array(self, value: object) -> bool:
        """Whether this is one of the framework's arrays.

        Args:
            value: Anything.
        """

    def resolve_device(self, device: object) -> Device:
        """Return a usable native device. By default there is only the CPU.

        Args:
            device: "auto", "cpu", "cuda:1", "gpu:1" or a native device.
        """
        parse_device(device, num_gpus=0)
        return "cpu"

    def device_of(self, array: Array) -> Device:
        """Return the native device that holds `array`.

        Args:
            array: A native array.
        """
        return "cpu"

    def move(self, array: Array, device: Device) -> Array:
        """Return `array` on `device`, without a copy if it is there already.

        Args:
            array: A native array.
            device: A native device.
        """
        return array

    @abstractmethod
    def from_numpy(self, values: NDArray[Any], device: Device) -> Array:
        """Copy `values` to `device`, keeping their type or widening it without loss.

        Args:
            values: They must not share memory with the result.
            device: A native device.
        """

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Return the values, perhaps without a copy. bfloat16 widens to float32.

        Args:
            array: A native array.
        """

    def to_numpy_briefly(self, array: Array) -> NDArray[Any]:
        """Like `to_numpy`, for a reader that is done before `array` is next used.

        With `has_bfloat16`, that type stays, as `ml_dtypes.bfloat16`. This is what files hold.

        Args:
            array: A native array.
        """
        return self.to_numpy(array)

    def send(self, array: Array, device: Device) -> Array:
        """Like `move`, for a batch: the copy should run beside the work that is queued.

        Args:
            array: A native array.
            device: The model's.
        """
        return self.move(array, device)

    def sends_ahead(self, device: Device) -> bool:
        """Whether batches go there by `send`, and the next one before this one's update.

        Args:
            device: The model's.
        """
        return False

    def region_of(self, array: Array) -> tuple[slice, ...] | None:
        """Return where this rank's part lies, or None unless the array is sharded over the ranks.

        Args:
            array: A native array. `to_numpy` refuses a sharded one.
        """
        return None

    def local(self, array: Array) -> Array:
        """Return this rank's part as a plain array, on the same memory.

        Args:
            array: A native array, sharded or not.
        """
        return array

    def from_shard(self, shard: Shard) -> Array:
        """Return a sharded native array. Needed only with `region_of`.

        Args:
            shard: This rank's part. `load_state` is given such parts too.
        """
        raise NotImplementedError

    def identity(self, array: Array) -> Hashable:
        """Return a key that live arrays share only if they are the same elements in one memory.

        Args:
            array: A native array.
        """
        return id(array)

    @abstractmethod
    def mean(self, array: Array) -> Array:
        """Return the differentiable mean of all elements, in float32 or wider.

        Args:
            array: A native array.
        """

    @abstractmethod
    def is_float(self, array: Array) -> bool:
        """Whether `array` has a floating-point type, bfloat16 included.

        Args:
            array: A native array.
        """

    def widen(self, array: Array) -> Array:
        """Return a float array in float32 or wider, differentiably.

        Args:
            array: A native array.
        """
        return array

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """Return a copy that has no part in any gradient.

        Args:
            array: A native array.
        """

    @abstractmethod
    def assign(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """Copy each source into its target, in the target's type.

        Args:
            targets: Native arrays, changed in place.
            sources: One for each target, of its shape.
        """

    @abstractmethod
    def move_towards(self, targets: Sequence[Array], sources: Sequence[Array], by: float) -> None:
        """target += by * (source - target), in place.

        Args:
            targets: Native arrays, such as the averages of an EMA.
            sources: One for each target, perhaps of another type.
            by: The share of the distance to move.
        """

    def is_further_term(self, term: Array, loss: Array) -> bool:
        """Whether `term` may have a gradient that `loss` does not hold already.

        Args:
            term: Another entry of the dict that the loss came in.
            loss: The entry named "loss".
        """
        return True

    def unpack_batch(self, batch: object) -> tuple[Any, ...] | None:
        """Turn a batch class of the framework's own into (inputs, *targets). Else None.

        Args:
            batch: What a loader gave.
        """
        return None

    def array_of(self, parameter: Any) -> Array:
        """Return the array that a native parameter holds.

        Args:
            parameter: A native parameter, or an array already.
        """
        return parameter

    def no_gradients(self) -> AbstractContextManager[object]:
        """Inside, nothing is recorded for a backward pass."""
        return nullcontext()

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the generators of every device.

        Args:
            seed: An integer of at least 0.
        """

    def seed_host(self, seed: int) -> None:
        """Seed the CPU's generator, as cheaply as possible.

        Args:
            seed: An integer of at least 0.
        """
        self.seed(seed)

    @abstractmethod
    def random_state(self) -> Any:
        """Return as much of the generators' state as can be read, as plain data."""

    @abstractmethod
    def set_random_state(self, state: Any) -> None:
        """Restore the generators.

        Args:
            state: What `random_state` returned.
        """

    def seed_next_draw(self, seed: int | None) -> None:
        """Seed, at the latest when a random number is next needed. None withdraws such a seed.

        Args:
            seed: An integer of 32 bits, or None.
        """
        if seed is not None:
            self.seed(seed)

    def initial_seed(self) -> int | None:
        """Return the seed that the CPU's generator was last given, if the framework tells."""
        return None

    def draw_seed(self) -> int:
        """Draw a random integer. Needed only where the state cannot be read."""
        return 0

    def with_own_rng(self, work: Callable[[], Result]) -> Result:
        """Run `work` so that it moves no generator whose state cannot be read.

        Args:
            work: It takes no argument, and its result is returned.
        """
        return work()

    def use_deterministic_kernels(self) -> None:  # noqa: B027
        """Prefer reproducible kernels to fast ones, where there is a choice."""

    def prepare_worker(self) -> None:  # noqa: B027
        """Make the framework safe to use in a freshly forked data worker."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for queued work, and raise its errors."""

    def peak_memory(self, device: Device) -> int | None:
        """Return the most bytes used on an accelerator, or None for the CPU.

        Args:
            device: A native device.
        """
        return None

    def memory_in_use(self) -> dict[str, tuple[int, int | None]]:
        """Map each device's name to the bytes in live arrays, and to those that are reserved."""
        return {}

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether `error` is the framework's report of a failed allocation.

        Args:
            error: Any exception.
        """
        return False

    def release_memory(self) -> None:  # noqa: B027
        """Hand cached memory back after running out of it."""
