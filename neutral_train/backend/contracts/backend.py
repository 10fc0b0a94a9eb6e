"""The factory of the roles, and the framework behind it."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from neutral_train.backend.contracts.arrays import Array, Arrays
from neutral_train.backend.contracts.data import LoaderParts
from neutral_train.backend.contracts.inspector import Inspector
from neutral_train.backend.contracts.model import Model, Precision
from neutral_train.backend.contracts.optimizer import Clock, Optimizer, Rates
from neutral_train.backend.contracts.parallel import Communicator, GradSync
from neutral_train.backend.contracts.scoring import Reduction, StatefulMetric
from neutral_train.backend.contracts.transport import Connector
from neutral_train.errors import UsageError


class Backend(ABC):
    """The factory of one framework's roles.

    Attributes:
        name: That of its `Framework`.
        arrays: The one `Arrays` of the process.
    """

    name: str
    arrays: Arrays

    @abstractmethod
    def is_model(self, value: object) -> bool:
        """Whether this is one of the framework's models.

        Args:
            value: Anything.
        """

    @abstractmethod
    def model(self, native: Any) -> Model:
        """Wrap a model, without changing it.

        Args:
            native: What `is_model` accepts.
        """

    def inference_model(self, native: Any) -> Model:
        """Wrap a model for `evaluate` and `predict`, which may run it wherever it is being trained.

        Args:
            native: What `is_model` accepts.
        """
        return self.model(native)

    @abstractmethod
    def optimizer(self, optimizer: Any, model: Model) -> Optimizer:
        """Wrap a native optimizer, or build one from an `nt.optim` spec.

        Args:
            optimizer: The native optimizer or the spec.
            model: The wrapped model, already on its device.
        """

    @abstractmethod
    def precision(self, model: Model, low_type: str | None) -> Precision:
        """Return the scopes of a forward pass.

        Args:
            model: The wrapped model.
            low_type: None, "float16", "bfloat16", or "auto" for the device's best.
        """

    @abstractmethod
    def named_loss(self, name: str) -> Callable[..., Array]:
        """Return a function of (output, target) that follows PyTorch's definition.

        Args:
            name: "cross_entropy", "mse", "l1" or "bce_with_logits".
        """

    def users_loss(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """Return the user's loss as a function of this backend's arrays.

        Args:
            loss: A loss function or module.
        """
        return loss

    def reduction(self, loss: Callable[..., Any]) -> Reduction:
        """Say what one of the framework's own losses takes its mean over.

        Args:
            loss: A loss function or module.
        """
        return Reduction()

    def stateful_metric(self, native: Any) -> StatefulMetric | None:
        """Wrap and empty a native metric that keeps state. For anything else return None.

        Args:
            native: What the user gave as a metric.
        """
        return None

    def grad_sync(
        self, model: Model, optimizers: Sequence[Optimizer], ranks: Communicator
    ) -> GradSync:
        """Return what averages the gradients. Asked for only where there are several ranks.

        Args:
            model: The wrapped model.
            optimizers: Its wrapped optimizers.
            ranks: The job's collectives.
        """
        raise UsageError(f"The {self.name} backend cannot train in several processes.")

    def profiled(self, phase: str) -> AbstractContextManager[object]:
        """Return a context that names its work in the framework's profiler, if that is running.

        Args:
            phase: "data", "forward", "backward" or "update".
        """
        return nullcontext()

    def inspector(self, model: Model) -> Inspector:
        """Return what looks inside a model.

        Args:
            model: The wrapped model.
        """
        raise UsageError(f"The {self.name} backend cannot look inside a model.")

    def rates(self, native_optimizer: Any) -> Rates:
        """Return the learning rates of an optimizer.

        Args:
            native_optimizer: One of the framework's own.
        """
        raise UsageError(f"The {self.name} backend has no optimizers of its own: use nt.optim.")

    def clock(self, native_scheduler: Any, rates: Rates | None) -> Clock:
        """Wrap a scheduler.

        Args:
            native_scheduler: One of the framework's own.
            rates: Those that it is to drive, if there are any.
        """
        raise UsageError(f"The {self.name} backend has no schedulers of its own: use nt.schedules.")

    def start_pass(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Return a native loader's batches from the start, with each sample once.

        Args:
            loader: A native loader, or any other iterable.
        """
        return iter(loader)

    def loader_parts(self, loader: object) -> LoaderParts | None:
        """Say where a native loader takes its samples from, unless it is a stream.

        Args:
            loader: A native loader, or any other iterable.
        """
        return None

    def with_batch_sampler(self, loader: Any, sampler: Iterable[list[int]]) -> Any:
        """Return a copy of a native loader that gives other batches, or None if it cannot.

        Args:
            loader: It is left unchanged.
            sampler: Yields the indices of each batch.
        """
        return None

    def dataset_arrays(self, dataset: object) -> list[Array] | None:
        """Return the arrays that a native dataset's samples are the rows of, if they are.

        Args:
            dataset: Any dataset.
        """
        return None

    def samplers(self, loader: object) -> list[Any]:
        """Return the parts of a native loader that may want `set_epoch`.

        Args:
            loader: A native loader, or any other iterable.
        """
        return []

    def loader_state(self, loader: object) -> Any:
        """Return what a native loader's next pass depends on, beside the global generators.

        Args:
            loader: A native loader, or any other iterable.
        """
        return None

    def load_loader_state(self, loader: object, state: Any) -> None:  # noqa: B027
        """Restore a native loader.

        Args:
            loader: A native loader, or any other iterable.
            state: What `loader_state` returned.
        """

    def loader_caveat(self, loader: object) -> str | None:
        """Say why running a native loader's pass again would not give the same batches.

        Args:
            loader: A native loader, or any other iterable.
        """
        return None

    def without_padding(self, loader: object) -> AbstractContextManager[object]:
        """Inside, a native loader repeats no sample to make the ranks' shares equal.

        Args:
            loader: A native loader, or any other iterable.
        """
        return nullcontext()

    def layer_attributes(self, layer: Any) -> dict[str, Any]:
        """Return what a layer holds, without its weights and its framework's bookkeeping.

        "type" names its kind, if the class's name does not. "graph" stands for code that it lacks.

        Args:
            layer: A native layer or loss.
        """
        return {}

    def optimizer_settings(self, native_optimizer: Any) -> dict[str, Any]:
        """Return what decides its updates, apart from its rates and its state.

        Args:
            native_optimizer: What `Optimizer.native` holds.
        """
        return {}

    def native_name(self, name: str, is_norm: bool) -> str | None:
        """Return this framework's name for another's weight, or None if it has no use for it.

        Args:
            name: A structural name, in any framework's spelling.
            is_norm: Whether it belongs to a normalisation layer.
        """
        return name

    def save_weights(self, state: Mapping[str, Array], path: Path) -> None:
        """Write the framework's own kind of weights file.

        Args:
            state: Native arrays by name.
            path: The file to write.
        """
        raise UsageError(f"The {self.name} backend has no file format of its own.")

    def builtin_model(self, name: str) -> Callable[..., Any] | None:
        """Return the factory of a model that configs may name, such as "cnn".

        Args:
            name: The name in the config.
        """
        return None


class Framework(ABC):
    """What is known about a framework without importing it. Entry points refer to one of these.

    `name` is also the framework's top-level module: that is how a model finds its backend.

    Attributes:
        name: The framework's top-level module.
        title: Its name in messages, such as "PyTorch".
        hyperparameter_dtype: What its update kernels round their settings to.
        weights_suffixes: Those of the files that `Backend.save_weights` writes.
        repaired_modules: The modules that do not import before `repair_imports`.

    Example::

        class Toynet(Framework):
            name = title = "toynet"

            def load(self):
                from toynet_backend import ToynetBackend

                return ToynetBackend()

        register_framework(Toynet())
    """

    name: str
    title: str
    hyperparameter_dtype = "float64"
    weights_suffixes: tuple[str, ...] = ()
    repaired_modules: tuple[str, ...] = ()

    def repair_imports(self) -> None:  # noqa: B027
        """Patch the process so that `repaired_modules` import. `load` must call it too."""

    @abstractmethod
    def load(self) -> Backend:
        """Import the framework."""

    def is_installed(self) -> bool:
        """Whether the framework can be found, without importing it."""
        return importlib.util.find_spec(self.name) is not None

    def unsupported_reason(self) -> str | None:
        """Say why the framework cannot work on this interpreter, if so."""
        return None

    def install_hint(self) -> str:
        """Say how to install the framework, as the end of a sentence."""
        return f"install {self.name}"

    def checks(self) -> dict[str, Callable[[], str]]:
        """Return what `neutral-train doctor` runs: each returns a finding, or raises."""
        return {}

    def fix_for(self, error_text: str) -> str | None:
        """Return the remedy for a known failure of `load` or of a check.

        Args:
            error_text: The error's message or traceback.
        """
        return None

    def zoo_model(self, name: str) -> Any:
        """Build a model of the framework's zoo without its weights, or return None.

        Args:
            name: The model's name in that zoo.
        """
        return None

    def saved_model(
        self, name: str, weights: str | None, outputs: Sequence[str] | None, needs_weights: bool
    ) -> Any:
        """Load a model from a file that holds its graph, or return None if `name` is no such file.

        Args:
            name: What the user gave on the command line.
            weights: The file of its weights, where the user named one.
            outputs: The layers to end the graph at, where the user named some.
            needs_weights: False where only its shapes are wanted.
        """
        return None

    def make_synchronous(self) -> str | None:
        """Make errors surface in the call that causes them. If it is too late, say why."""
        return None

    def portable_optimizer_state(
        self, state: Mapping[str, Any], rate: float
    ) -> tuple[str, dict[str, Any]]:
        """Return a saved optimizer's kind and state as `nt.optim` has them.

        Args:
            state: What `Optimizer.state` returned, in NumPy, with its "kind".
            rate: The learning rate of its last update.
        """
        return state["kind"], state["parameters"]

    def connector(self) -> Connector | None:
        """Return the framework's own means of connecting processes, if it has one."""
        return None
