"""The roles around a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from inspect import Signature
from typing import Any, NamedTuple

from neutral_train.backend.contracts.arrays import Array, Device, Shape


class Parameter(NamedTuple):
    """A parameter that an optimizer could train.

    Args:
        native: The framework's own object.
        is_trainable: False while it is frozen.
        is_norm: Whether it is the scale or the shift of a normalisation layer.
    """

    native: Any
    is_trainable: bool
    is_norm: bool


class Statistics(ABC):
    """The running statistics that a step changes even if its update is never made."""

    @abstractmethod
    def remember(self) -> None:
        """Keep a copy of the present values."""

    @abstractmethod
    def restore(self) -> None:
        """Go back to the values at `remember`. One that had no value then starts afresh."""

    @abstractmethod
    def watched(self) -> Mapping[str, Array]:
        """Return the arrays that might turn non-finite without the loss showing it."""


class Model(ABC):
    """A native model. Names are structural, such as "features.0.weight".

    Attributes:
        native: The model as the user gave it.
        is_sharded: Whether each rank holds a part of the weights, so that all must call it at once.
    """

    native: Any
    is_sharded = False

    def before_each_forward(self, callback: Callable[..., None]) -> AbstractContextManager[object]:
        """Inside, a sharded model shows `callback` the arguments of each call.

        Args:
            callback: It takes them as the model does.
        """
        raise NotImplementedError

    @property
    def unwrapped(self) -> Any:
        """The user's model, without wrappers for compiling or parallelism."""
        return self.native

    @property
    def device(self) -> Device:
        """The native device that holds the weights."""
        return "cpu"

    @property
    @abstractmethod
    def float_type(self) -> str:
        """The type that NumPy floats take on their way in: "float16", "float32" or "float64"."""

    def narrow(self, array: Array) -> Array:
        """Give an input that came from NumPy the model's type, if that is one which NumPy lacks.

        Args:
            array: A native float array.
        """
        return array

    def move_to(self, device: Device) -> None:  # noqa: B027
        """Move the weights and statistics.

        Args:
            device: A native device.
        """

    def start_training(self) -> None:  # noqa: B027
        """Make the model ready to train, or say why it cannot be."""

    def run_scope(self) -> AbstractContextManager[object]:
        """Around a whole run, for what a step of the user's own needs too."""
        return nullcontext()

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[object]:
        """Evaluation mode. Every layer gets its own mode back afterwards."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model.

        Args:
            *args: Its inputs.
            **kwargs: The entries of a dict batch.
        """
        return self.native(*args, **kwargs)

    def signature(self) -> Signature | None:
        """Return the arguments that `forward` takes. With None, a batch is one argument."""
        return None

    def call_step(self, step_fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        """Return `step_fn(model, batch)`, compiled and averaged over ranks as `forward` would be.

        Args:
            step_fn: The user's function. It may call any part of the model, any number of times.
            batch: Its second argument.
        """
        return step_fn(self.native, batch)

    def without_wrappers(self) -> AbstractContextManager[object]:
        """Inside, calling `native` only calls `unwrapped`."""
        return nullcontext()

    def aligned_labels(self, batch: Mapping[str, Any]) -> Array:
        """Return the label that each position of the logits predicts, with -100 for none.

        Args:
            batch: A dict batch with "labels", in native arrays.
        """
        return batch["labels"]

    def count_labels(self, batch: Mapping[str, Any]) -> int | None:
        """Count the labels in a dict batch that the model's own loss is a mean over, if known.

        Its arrays may still be NumPy's.

        Args:
            batch: The keyword arguments of `forward`.
        """
        return None

    def compile(self) -> None:  # noqa: B027
        """Make `forward` faster if the framework can, with the same results."""

    @abstractmethod
    def parameters(self) -> dict[str, Parameter]:
        """Return what an optimizer could train. A shared one appears under its first name."""

    @abstractmethod
    def set_frozen(self, frozen: bool) -> None:
        """Stop or restart the gradients and the normalisation statistics, in every mode.

        Args:
            frozen: True to stop them.
        """

    def training_flags(self) -> dict[str, bool]:
        """Say by name what is frozen, and whatever else a hook may switch off in mid-run."""
        return {}

    def set_training_flags(self, flags: Mapping[str, bool]) -> None:  # noqa: B027
        """Take some of what `switches` returned.

        Args:
            flags: Those to set. The others stay as they are.
        """

    @abstractmethod
    def statistics(self) -> Statistics:
        """Return the running statistics of the layers that the model has now."""

    @abstractmethod
    def state(self) -> dict[str, Array]:
        """Return every parameter and statistic that has a value, without copying."""

    def state_shapes(self) -> dict[str, Shape | None]:
        """Return the shape that `load_state` expects under each name, 0 for an unknown length.

        None stands for an entry that takes any value.
        """
        return {name: tuple(array.shape) for name, array in self.state().items()}

    def deferred_names(self) -> set[str]:
        """Return the names that have no value until a forward pass reaches them."""
        return set()

    def cast(self, float_type: str) -> None:
        """Give the weights another type.

        Args:
            float_type: A name such as "float64".
        """
        raise NotImplementedError

    def exported_names(self) -> dict[str, str]:
        """Map the structural names to those in the framework's exported graphs, if they differ."""
        return {}

    @abstractmethod
    def load_state(self, state: Mapping[str, Any]) -> None:
        """Copy NumPy arrays into the named entries, keeping each entry's device and type.

        Args:
            state: Some or all of the names in `state_shapes`.
        """


class Precision(ABC):
    """The scopes that the forward pass and the loss run in.

    Attributes:
        low_type: "float16" or "bfloat16" under mixed precision.
        notice: What a user should know about it on this device.
    """

    low_type: str | None = None
    notice: str | None = None

    @abstractmethod
    def training_scope(self) -> AbstractContextManager[object]:
        """Training mode, with gradients recorded."""

    def low_precision_scope(self) -> AbstractContextManager[object]:
        """Convolutions and dense layers compute in `low_type`. The weights stay in float32."""
        return nullcontext()
