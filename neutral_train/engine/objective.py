"""From a batch to the loss terms."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from neutral_train.backend.contracts import Array, Backend, Model, Precision
from neutral_train.backend.loss_shapes import LOSS_NAMES, squeezed
from neutral_train.backend.patching import attribute
from neutral_train.engine.labelled_batch import logits_of
from neutral_train.engine.model_call import ModelCall
from neutral_train.errors import DataError, UsageError
from neutral_train.utils.checks import BadArgument, check_choice, type_name
from neutral_train.utils.nested import children, map_leaves, rebuild

TOTAL_LOSS = "total_loss"
RESERVED_NAMES = (
    "iter",
    "lr",
    "data_time",
    "iter_time",
    "grad_norm",
    "loss_scale",
    "skipped_updates",
)

LossFunction = str | Callable[..., Any] | None
StepFunction = Callable[[Any, Any], Any] | None


def split_batch(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, (list, tuple)) or not batch:
        raise DataError(
            "With a loss or metric function, a batch must be a tuple or list (inputs, *targets), "
            f"not {type_name(batch)}. Or leave the function out, and let the model or a step_fn "
            "compute it."
        )
    return batch[0], batch[1:]


def loss_field(output: Any) -> Any:
    """Return the `loss` of an output that also holds predictions, as transformers' do."""
    if hasattr(output, "loss") and output.loss is None:
        raise DataError(
            f"The model's output, {type_name(output)}, has no loss. Put the labels in the batch, "
            "under the name that the model expects, or pass step_fn or loss_fn."
        )
    if isinstance(output, Mapping) and not hasattr(output, "loss") and "loss" in output:
        forms = {_form(value) for value in output.values()} - {()}
        return output if forms <= {_form(output["loss"])} else output["loss"]
    return getattr(output, "loss", output)


def is_score(value: Any) -> bool:
    """Whether it is one number, or one for each sample."""
    return (form := _form(value)) is not None and len(squeezed(form)) <= 1


def _form(value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return ()
    if not hasattr(value, "shape"):
        return None
    return tuple(value.shape) if squeezed(tuple(value.shape)) else ()


class Objective:
    """Calls the model and the loss function in the way that the Trainer's arguments describe."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        precision: Precision,
        loss_fn: LossFunction,
        unpack_batch_dict: bool,
        step_fn: StepFunction = None,
    ) -> None:
        if isinstance(step_fn, type) or not (step_fn is None or callable(step_fn)):
            message = f"step_fn must be a function of (model, batch), not {step_fn!r}."
            raise BadArgument(message, "step_fn")
        if step_fn is not None and (loss_fn is not None or unpack_batch_dict):
            other = "unpack_batch_dict" if loss_fn is None else "loss_fn"
            message = f"step_fn calls the model and computes the loss itself: leave {other} out."
            raise BadArgument(message, "step_fn")
        self.step_fn = step_fn
        self.precision = precision
        self.arrays = backend.arrays
        self._model = model
        self._call_model, self.unpack = ModelCall(model, unpack_batch_dict), unpack_batch_dict
        self.loss_fn = loss_fn  # As it was given.
        if isinstance(loss_fn, str):
            loss_fn = with_one_target(
                backend.named_loss(check_choice("loss_fn", loss_fn, LOSS_NAMES))
            )
        elif isinstance(loss_fn, type) or not (loss_fn is None or callable(loss_fn)):
            message = f"loss_fn must be a name, a function or a loss object, not {loss_fn!r}."
            raise BadArgument(message, "loss_fn")
        elif loss_fn is not None:
            loss_fn = backend.users_loss(loss_fn)
        self._loss_fn = loss_fn
        self.num_values: int | None = None  # Of the last loss, if it had one for each sample.
        self._is_added: dict[str, bool] = {}

    def __call__(self, batch: Any) -> Any:
        """Return the loss as the model or the user's function gives it."""
        if self.step_fn is not None:
            # It may pop the labels, which the batch's weight and a replay still need.
            own = rebuild(batch, children(batch) or []) if isinstance(batch, Mapping) else batch
            return self._forward(self._model.call_step, self.step_fn, own)
        if self._loss_fn is None:
            return self._forward(self._call_model, batch)
        inputs, targets = split_batch(batch)
        return self._loss_fn(self._forward(self._call_model, inputs), *targets)

    def in_full_precision(self, batch: Any) -> Any:
        with attribute(self.precision, "low_type", None):
            return self(batch)

    def losses(self, batch: Any) -> dict[str, Array]:
        with self.precision.training_scope():
            return self.reduce(self(batch))

    def losses_in_present_mode(self, batch: Any) -> dict[str, Array]:
        return self.reduce(self(batch))

    def losses_of(self, output: Any, targets: Any) -> dict[str, Array]:
        return self.reduce(output if self._loss_fn is None else self._loss_fn(output, *targets))

    def _forward(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.precision.low_type is None:
            return function(*args)
        with self.precision.low_precision_scope():
            output = function(*args)
        return map_leaves(self._widen, output)  # The loss is computed in float32.

    def _widen(self, leaf: Any) -> Any:
        is_float = self.arrays.is_array(leaf) and self.arrays.is_float(leaf)
        return self.arrays.widen(leaf) if is_float else leaf

    def reduce(self, loss: Any) -> dict[str, Array]:
        """Return scalars by name, `TOTAL_LOSS` first. A term may also be a plain number."""
        self.num_values = None
        if self.arrays.is_array(loss):
            return {TOTAL_LOSS: self._total(loss)}
        if self.step_fn is not None and isinstance(loss, Mapping) and not hasattr(loss, "loss"):
            return self._step_losses(loss)
        loss = loss_field(loss)
        if self.arrays.is_array(loss) or not isinstance(loss, Mapping):
            return {TOTAL_LOSS: self._total(loss)}
        _check_names(loss)
        terms = {
            str(name): float(term)
            if isinstance(term, numbers.Real)
            else self._scalar(f"The loss term {name!r}", term)
            for name, term in loss.items()
        }
        if all(isinstance(term, float) for term in terms.values()):
            raise UsageError(f"The dict of losses holds no array to differentiate: {terms}.")
        first, *others = (term for name, term in terms.items() if self._adds(name, loss))
        return {TOTAL_LOSS: sum(others, first), **terms}

    def _total(self, loss: Any) -> Array:
        total = self._scalar("The loss", loss)
        self.num_values = shape[0] if (shape := loss.shape) else None
        return total

    def _step_losses(self, result: Mapping[str, Any]) -> dict[str, Array]:
        if "loss" not in result:
            raise UsageError(
                f"step_fn returned a dict of {list(result)}, but only its 'loss' is trained on. "
                "Add that entry."
            )
        _check_names(result)
        losses = dict.fromkeys((TOTAL_LOSS, "loss"), self._total(result["loss"]))
        for name, value in result.items():
            if isinstance(value, numbers.Real):
                losses[str(name)] = float(value)
            elif name != "loss":  # A copy, or DistributedDataParallel would wait for its gradient.
                own = self.arrays.copy(value) if self.arrays.is_array(value) else value
                losses[str(name)] = self._scalar(f"The entry {name!r} of step_fn's dict", own)
        return losses

    def _adds(self, name: str, terms: Mapping[str, Any]) -> bool:
        """Beside a term named "loss", its own parts and mere readings are only logged."""
        if name == "loss" or not self.arrays.is_array(terms.get("loss")):
            return True
        if not self._is_added.get(name):
            term = terms[name]
            is_array = self.arrays.is_array(term)
            self._is_added[name] = is_array and self.arrays.is_further_term(term, terms["loss"])
        return self._is_added[name]

    def _scalar(self, what: str, loss: Any) -> Array:
        is_array = self.arrays.is_array(loss)
        if is_array and (len(shape := loss.shape) < 2 or set(shape[1:]) == {1}):
            return self.arrays.mean(loss)
        got = f"has shape {tuple(loss.shape)}" if is_array else f"is {type_name(loss)}"
        is_models = self._loss_fn is None and self.step_fn is None
        fix = "If the model returns predictions, pass loss_fn." if is_models else ""
        raise UsageError(
            f"{what} {got}. It must be a scalar array, one value per sample, or a dict of "
            f"those. {fix}".strip()
        )


def _check_names(terms: Mapping[str, Any]) -> None:
    for name in terms:
        if name in RESERVED_NAMES or (name == TOTAL_LOSS and len(terms) > 1):
            raise UsageError(
                f"A loss term cannot be named {name!r}: the Trainer adds up the terms and "
                "records that name itself. Rename the term or leave it out."
            )


def with_one_target(loss: Callable[..., Array]) -> Callable[..., Array]:
    def checked(output: Any, *targets: Any) -> Array:
        output = logits_of(output)
        if len(targets) != 1 or not hasattr(targets[0], "shape") or not hasattr(output, "shape"):
            raise DataError(
                "A named loss or metric needs one output array and batches of (inputs, target), "
                f"but the output is {type_name(output)} and the targets are "
                f"{[type_name(target) for target in targets]}. Pass a function of your own."
            )
        return loss(output, targets[0])

    return checked
