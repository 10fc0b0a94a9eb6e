"""The role that looks inside a model, for `nt.debug` and `nt.parity`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from neutral_train.backend.contracts.arrays import Array, Device, Shape

# Called in place of a layer's forward, with its path, that forward, and its arguments.
Around = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Description(NamedTuple):
    """A layer in words that are the same for every framework, with PyTorch's conventions.

    Kinds: dense, conv, conv_transpose, embedding, batch_norm, layer_norm, group_norm,
    instance_norm, lstm, gru, rnn, prelu, activation, softmax, pool, dropout, resize, loss, other.

    Args:
        kind: One of the kinds above.
        settings: Its hyperparameters, such as "stride".
    """

    kind: str
    settings: dict[str, Any]


@dataclass
class GraphLayer:
    """An operator of a graph that one layer holds, such as an imported model's.

    Args:
        type: The operator's name.
        describe: Returns its kind and settings.
        weights: The structural names of those that it takes, by role, such as "bias".
    """

    type: str
    describe: Callable[[], Description]
    weights: dict[str, str]


class Form(NamedTuple):
    """The shape and the type of an array.

    Args:
        shape: Its lengths.
        dtype: A name such as "float32".
    """

    shape: Shape
    dtype: str


class Abstraction(ABC):
    """Symbolic arrays, such as meta tensors, which have a form but no values.

    Attributes:
        inputs: One for each of the model's inputs.
    """

    inputs: list[Any]

    @abstractmethod
    def forms(self, value: object) -> list[Form]:
        """Return the forms that `value` stands for: none unless it is symbolic.

        Args:
            value: A layer's input or output.
        """

    def parameter_shapes(self) -> dict[str, Shape]:
        """Return the shapes that the forward pass has settled, where the model does not know."""
        return {}


class Inspector(ABC):
    """Intercepts, describes and differentiates a model's layers. `Backend.inspector` makes it."""

    @abstractmethod
    def layers(self) -> dict[str, Any]:
        """Return every layer under its first path, parents first. The model's own path is ""."""

    def graph_layers(self) -> dict[str, GraphLayer]:
        """Return, by path, what `intercepting` calls as layers though they are none of `layers`."""
        return {}

    @abstractmethod
    def describe(self, layer: Any) -> Description:
        """Return a layer's kind and settings.

        Args:
            layer: One of `layers`.
        """

    @abstractmethod
    def intercepting(self, around: Around, split: bool = False) -> AbstractContextManager[object]:
        """Inside, nothing is compiled and every layer is called through `around`.

        Args:
            around: Takes a layer's path, its forward method, and its positional and keyword
                arguments.
            split: Make an activation that is built into a layer a call of its own, after it.
        """

    @abstractmethod
    def scratch(self, float_type: str | None = None) -> AbstractContextManager[object]:
        """Inside, the model holds copies. Its weights, gradients and modes come back untouched.

        Args:
            float_type: What to cast the copies to, such as "float64".
        """

    @abstractmethod
    def mode(self, training: bool, recording: bool) -> AbstractContextManager[object]:
        """Set the mode of forward passes. Use only inside `scratch`.

        Args:
            training: Training or evaluation mode.
            recording: Whether gradients are recorded.
        """

    @abstractmethod
    def freeze(self, names: Collection[str]) -> None:
        """Inside `scratch`, stop the gradients of these parameters.

        Args:
            names: Structural names.
        """

    @abstractmethod
    def abstracted(self, inputs: Sequence[Form]) -> AbstractContextManager[Abstraction]:
        """Inside, the model can be called on symbolic arrays, and computes nothing.

        Args:
            inputs: The form of each input.
        """

    @abstractmethod
    def tap(self, array: Array) -> tuple[Array, Any]:
        """Return an equal array, and a handle by which `gradients` gives its gradient.

        Args:
            array: A layer's output.
        """

    @abstractmethod
    def gradients(
        self, loss: Array, taps: Sequence[Any] = ()
    ) -> tuple[dict[str, Array], list[Array | None]]:
        """Inside `scratch`, differentiate for each tap, and each parameter that is reached.

        Args:
            loss: A scalar.
            taps: Handles from `tap`.
        """

    @abstractmethod
    def stored_gradients(self) -> dict[str, Array]:
        """Return what the framework's own backward has left on the parameters."""

    def hessian_product(
        self, loss: Array
    ) -> Callable[[Mapping[str, Array]], dict[str, Array]] | None:
        """Return the exact product with a vector, or None without second derivatives.

        Args:
            loss: A scalar, computed while recording.
        """
        return None

    @abstractmethod
    def devices(self) -> dict[str, Device]:
        """Return the device of each parameter, statistic and array that a layer holds."""

    def without_dropout(self) -> AbstractContextManager[list[float]]:
        """Inside `scratch`, dropout passes everything. The list collects each call's rate."""
        return nullcontext([])

    def compiled_paths(self) -> list[str]:
        """Return the layers that normally run compiled, parents first."""
        return []

    def compiling(self, path: str) -> AbstractContextManager[object]:
        """Inside `scratch`, that layer runs compiled again, from a new trace.

        Args:
            path: One of `compiled_paths`.
        """
        return nullcontext()
