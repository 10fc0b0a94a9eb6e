"""What a backend provides. Each role is documented here, once.

A backend knows its framework and nothing else: the core owns the order of a step, the walk over
batches and every policy. "Native" means an object of the framework's own, such as a tensor.
"""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from neutral_train.errors import UsageError

__all__ = [
    "Arrays",
    "Backend",
    "Clock",
    "Framework",
    "Model",
    "Optimizer",
    "Parameter",
    "Precision",
    "Rates",
    "Reading",
    "Statistics",
]

Array = Any  # A native array.
Device = Any  # A native device.
Shape = tuple[int, ...]


class Arrays(ABC):
    """Recognises, places and converts arrays, and owns the framework's random numbers."""

    # If False, the core derives a seed for each step instead of saving the generators' state.
    can_read_random_state = True

    @abstractmethod
    def is_array(self, value: object) -> bool: ...

    @abstractmethod
    def resolve_device(self, device: object) -> Device:
        """Turn "auto", "cpu", "cuda:1", "gpu:1" or a native device into a usable native one."""

    @abstractmethod
    def device_of(self, array: Array) -> Device: ...

    @abstractmethod
    def move(self, array: Array, device: Device) -> Array:
        """Return `array` on `device`, without a copy if it is there already."""

    @abstractmethod
    def from_numpy(self, values: NDArray[Any], device: Device) -> Array:
        """Copy `values` to `device`, keeping their type or widening it without loss."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Return the values, perhaps without a copy. bfloat16 widens to float32."""

    def to_numpy_briefly(self, array: Array) -> NDArray[Any]:
        """Like `to_numpy`, for a reader that is done before `array` is next used."""
        return self.to_numpy(array)

    @abstractmethod
    def mean(self, array: Array) -> Array:
        """Return the differentiable mean of all elements, in float32 or wider."""

    @abstractmethod
    def is_float(self, array: Array) -> bool: ...

    @abstractmethod
    def widen(self, array: Array) -> Array:
        """Return a float array in float32 or wider, differentiably."""

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """Return a copy that has no part in any gradient."""

    @abstractmethod
    def assign(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """Copy each source into its target, in the target's type."""

    @abstractmethod
    def move_towards(self, targets: Sequence[Array], sources: Sequence[Array], by: float) -> None:
        """target += by * (source - target), in place."""

    def unpack_batch(self, batch: object) -> tuple[Any, ...] | None:
        """Turn a batch class of the framework's own into (inputs, *targets). Else None."""
        return None

    def array_of(self, parameter: Any) -> Array:
        """Return the array that a native parameter holds."""
        return parameter

    @abstractmethod
    def no_gradients(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the generators of every device."""

    def seed_host(self, seed: int) -> None:
        """Seed the CPU's generator, as cheaply as possible."""
        self.seed(seed)

    @abstractmethod
    def random_state(self) -> Any:
        """Return as much of the generators' state as can be read, as plain data."""

    @abstractmethod
    def set_random_state(self, state: Any) -> None: ...

    def seed_next_draw(self, seed: int | None) -> None:
        """Seed, at the latest when a random number is next needed. None withdraws such a seed."""
        if seed is not None:
            self.seed(seed)

    def draw_seed(self) -> int:
        """Draw a random integer. Needed only where the state cannot be read."""
        return 0

    def use_deterministic_kernels(self) -> None:  # noqa: B027
        """Prefer reproducible kernels to fast ones, where there is a choice."""

    def prepare_worker(self) -> None:  # noqa: B027
        """Make the framework safe to use in a freshly forked data worker."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for queued work, and raise its errors."""

    def peak_memory(self, device: Device) -> int | None:
        """Return the most bytes used on an accelerator, or None for the CPU."""
        return None

    def is_out_of_memory(self, error: BaseException) -> bool:
        return False

    def release_memory(self) -> None:  # noqa: B027
        """Hand cached memory back after running out of it."""


class Parameter(NamedTuple):
    native: Any
    is_trainable: bool
    is_norm: bool  # It is the scale or the shift of a normalisation layer.


class Statistics(ABC):
    """The running statistics that a step changes even if its update is never made."""

    @abstractmethod
    def remember(self) -> None: ...

    @abstractmethod
    def restore(self) -> None:
        """Go back to the values at `remember`. One that had no value then starts afresh."""

    @abstractmethod
    def watched(self) -> Mapping[str, Array]:
        """Return the arrays that might turn non-finite without the loss showing it."""


class Model(ABC):
    """A native model. Names are structural, such as "features.0.weight"."""

    native: Any

    @property
    def unwrapped(self) -> Any:
        """The user's model, without wrappers for compiling or parallelism."""
        return self.native

    @property
    @abstractmethod
    def device(self) -> Device: ...

    @property
    @abstractmethod
    def float_type(self) -> str:
        """The type that NumPy floats take on their way in: "float16", "float32" or "float64"."""

    @abstractmethod
    def move_to(self, device: Device) -> None: ...

    @abstractmethod
    def start_training(self) -> None:
        """Make the model ready to train, or say why it cannot be."""

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[object]:
        """Evaluation mode. Every layer gets its own mode back afterwards."""

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def compile(self) -> None:  # noqa: B027
        """Make `forward` faster if the framework can, with the same results."""

    @abstractmethod
    def parameters(self) -> dict[str, Parameter]:
        """Return what an optimizer could train. A shared one appears under its first name."""

    @abstractmethod
    def set_frozen(self, frozen: bool) -> None:
        """Stop or restart the gradients and the normalisation statistics, in every mode."""

    @abstractmethod
    def statistics(self) -> Statistics: ...

    @abstractmethod
    def state(self) -> dict[str, Array]:
        """Return every parameter and statistic that has a value, without copying."""

    @abstractmethod
    def state_shapes(self) -> dict[str, Shape | None]:
        """Return the shape that `load_state` expects under each name, 0 for an unknown length.

        None stands for an entry that takes any value.
        """

    def deferred_names(self) -> set[str]:
        """Return the names that have no value until a forward pass reaches them."""
        return set()

    def exported_names(self) -> dict[str, str]:
        """Map the structural names to those in the framework's exported graphs, if they differ."""
        return {}

    @abstractmethod
    def load_state(self, state: Mapping[str, Any]) -> None:
        """Copy NumPy arrays into the named entries, keeping each entry's device and type."""


class Rates(ABC):
    """An optimizer's learning rates, one for each group of parameters."""

    native: Any

    @abstractmethod
    def get_rates(self) -> list[float]: ...

    @abstractmethod
    def set_rates(self, rates: Sequence[float]) -> None: ...

    def attached_scheduler(self) -> Any:
        """Return the native scheduler that the optimizer itself steps at each update, if any."""
        return None

    def hand_back(self) -> None:  # noqa: B027
        """Let the attached scheduler decide again, until the next `set_rates`."""


class Reading(NamedTuple):
    values: list[float]  # Of the scalars.
    norm: float  # Of all gradients together.
    bad_gradients: list[str]  # The parameters whose gradient is not finite.
    bad_watched: list[str]


class Optimizer(ABC):
    """Gradients and the update. A parameter that got no gradient is left entirely alone."""

    native: Any
    rates: Rates
    kind: str  # The update rule's name. State is only loaded into the same kind.

    @abstractmethod
    def backward(self, loss: Array, factor: float) -> None:
        """Compute the gradients of `factor * loss`."""

    @abstractmethod
    def hold_gradients(self, scalars: Sequence[Array]) -> list[float]:
        """Keep the gradients for the next `backward` to add to, and read `scalars`."""

    @abstractmethod
    def settle_gradients(self, factor: float) -> None:
        """Leave `factor` times the sum of all backward passes where the framework keeps it."""

    @abstractmethod
    def read(
        self, scalars: Sequence[Array], watched: Mapping[str, Array], clipping: bool
    ) -> Reading:
        """Measure everything in one transfer to the host. Errors of queued work surface here.

        The norm may be rough unless `clipping`.
        """

    @abstractmethod
    def clip_by_norm(self, max_norm: float, norm: float) -> None:
        """Scale the gradients by min(1, max_norm / (norm + 1e-6))."""

    @abstractmethod
    def clip_by_value(self, limit: float) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def zero_gradients(self) -> None: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return state, never settings. "parameters" maps each name to its slots."""

    @abstractmethod
    def state_names(self) -> set[str]:
        """Return the names that "parameters" may hold."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take what `state` returned, with NumPy arrays in place of native ones."""


class Precision(ABC):
    """The scopes that the forward pass and the loss run in."""

    low_type: str | None = None  # "float16" or "bfloat16" under mixed precision.
    notice: str | None = None  # What a user should know about it on this device.

    @abstractmethod
    def training_scope(self) -> AbstractContextManager[object]:
        """Training mode, with gradients recorded."""

    def low_precision_scope(self) -> AbstractContextManager[object]:
        """Convolutions and dense layers compute in `low_type`. The weights stay in float32."""
        return nullcontext()


class Clock(ABC):
    """A schedule and its position. It computes rates, and leaves setting them to the core.

    A clock has no state to save: the core rewinds it and plays the same steps again.
    """

    base_rates: list[float]
    needs_metric = False

    @abstractmethod
    def rates(self) -> list[float]: ...

    @abstractmethod
    def advance(self, metric: float | None) -> None:
        """Move one step on. A clock that needs a metric and gets none keeps its rates."""

    @abstractmethod
    def rewind(self) -> None:
        """Go back to the position that the clock was made at."""


class Backend(ABC):
    """The factory of one framework's roles."""

    name: str
    arrays: Arrays

    @abstractmethod
    def is_model(self, value: object) -> bool: ...

    @abstractmethod
    def model(self, native: Any) -> Model: ...

    @abstractmethod
    def optimizer(self, optimizer: Any, model: Model) -> Optimizer:
        """Wrap a native optimizer, or build one from an `nt.optim` spec."""

    @abstractmethod
    def precision(self, model: Model, low_type: str | None) -> Precision:
        """`low_type` is None, "float16", "bfloat16", or "auto" for the device's best."""

    @abstractmethod
    def named_loss(self, name: str) -> Callable[..., Array]:
        """Return "cross_entropy", "mse", "l1" or "bce_with_logits", as PyTorch defines it."""

    def rates(self, native_optimizer: Any) -> Rates:
        raise UsageError(f"The {self.name} backend has no optimizers of its own: use nt.optim.")

    def clock(self, native_scheduler: Any, rates: Rates | None) -> Clock:
        """Wrap a native scheduler that is to drive `rates`, if there are any."""
        raise UsageError(f"The {self.name} backend has no schedulers of its own: use nt.schedules.")

    def samplers(self, loader: object) -> list[Any]:
        """Return the parts of a native loader that may want `set_epoch`."""
        return []

    def loader_state(self, loader: object) -> Any:
        """Return what a native loader's next pass depends on, beside the global generators."""
        return None

    def load_loader_state(self, loader: object, state: Any) -> None:  # noqa: B027
        """Take what `loader_state` returned."""

    def loader_caveat(self, loader: object) -> str | None:
        """Say why running a native loader's pass again would not give the same batches."""
        return None

    def native_name(self, name: str, is_norm: bool) -> str | None:
        """Return this framework's name for another's weight, or None if it has no use for it."""
        return name

    def save_weights(self, state: Mapping[str, Array], path: Path) -> None:
        """Write the framework's own kind of weights file."""
        raise UsageError(f"The {self.name} backend has no file format of its own.")

    def builtin_model(self, name: str) -> Callable[..., Any] | None:
        """Return the factory of a model that configs may name, such as "cnn"."""
        return None


class Framework(ABC):
    """What is known about a framework without importing it. Entry points refer to one of these.

    `name` is also the framework's top-level module: that is how a model finds its backend.
    """

    name: str
    title: str
    weights_suffixes: tuple[str, ...] = ()  # Of the files that `Backend.save_weights` writes.

    @abstractmethod
    def load(self) -> Backend:
        """Import the framework."""

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.name) is not None

    def unsupported_reason(self) -> str | None:
        """Say why the framework cannot work on this interpreter, if so."""
        return None

    def install_hint(self) -> str:
        return f"install {self.name}"

    def checks(self) -> dict[str, Callable[[], str]]:
        """Return what `neutral-train doctor` runs: each returns a finding, or raises."""
        return {}

    def fix_for(self, error_text: str) -> str | None:
        """Return the remedy for a known failure of `load` or of a check."""
        return None
