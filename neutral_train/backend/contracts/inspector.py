"""The role that looks inside a model, for `nt.debug` and `nt.parity`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

from neutral_train.backend.contracts.arrays import Array, Device, Shape

Result = TypeVar("Result")

# Called in place of a layer's forward, with its path, that forward, and its arguments.
Around = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Description(NamedTuple):
    """A layer in words that are the same for every framework, with PyTorch's conventions.

    Kinds: dense, conv, conv_transpose, embedding, batch_norm, layer_norm, group_norm,
    instance_norm, lstm, gru, rnn, prelu, activation, softmax, pool, dropout, resize, loss, other.
    """

    kind: str
    settings: dict[str, Any]


class Form(NamedTuple):
    shape: Shape
    dtype: str


class Abstraction(ABC):
    """Stand-ins for arrays, which have a form but no values."""

    inputs: list[Any]

    @abstractmethod
    def forms(self, value: object) -> list[Form]:
        """Return the forms that `value` stands for: none if it is no stand-in."""

    def parameter_shapes(self) -> dict[str, Shape]:
        """Return the shapes that the forward pass has settled, where the model does not know."""
        return {}


class Inspector(ABC):
    @abstractmethod
    def layers(self) -> dict[str, Any]:
        """Return every layer under its first path, parents first. The model's own path is ""."""

    @abstractmethod
    def describe(self, layer: Any) -> Description: ...

    @abstractmethod
    def intercepting(self, around: Around, split: bool = False) -> AbstractContextManager[object]:
        """Inside, nothing is compiled and every layer is called through `around`.

        With `split`, an activation that is built into a layer is a call of its own, after it.
        """

    @abstractmethod
    def scratch(self, float_type: str | None = None) -> AbstractContextManager[object]:
        """Inside, the model holds copies. Its weights, gradients and modes come back untouched."""

    def aside(self, work: Callable[[], Result]) -> Result:
        """Run `work` without using up random numbers whose generator cannot be saved."""
        return work()

    @abstractmethod
    def mode(self, training: bool, recording: bool) -> AbstractContextManager[object]:
        """Use only inside `scratch`."""

    @abstractmethod
    def freeze(self, names: Collection[str]) -> None:
        """Inside `scratch`, stop the gradients of these parameters."""

    @abstractmethod
    def abstracted(self, inputs: Sequence[Form]) -> AbstractContextManager[Abstraction]:
        """Inside, the model can be called on stand-ins, and computes nothing."""

    @abstractmethod
    def tap(self, array: Array) -> tuple[Array, Any]:
        """Return an equal array, and a handle by which `gradients` gives its gradient."""

    @abstractmethod
    def gradients(
        self, loss: Array, taps: Sequence[Any] = ()
    ) -> tuple[dict[str, Array], list[Array | None]]:
        """Inside `scratch`, differentiate for each tap, and each parameter that is reached."""

    @abstractmethod
    def stored_gradients(self) -> dict[str, Array]:
        """Return what the framework's own backward has left on the parameters."""

    def hessian_product(
        self, loss: Array
    ) -> Callable[[Mapping[str, Array]], dict[str, Array]] | None:
        """Return the exact product with a vector, or None without second derivatives."""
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
        """Inside `scratch`, that layer runs compiled again, from a new trace."""
        return nullcontext()
