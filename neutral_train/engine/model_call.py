"""How a batch reaches a model: as one argument, or spread over those of its `forward`.

It is spread only where the model cannot have meant it as one.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from inspect import Parameter
from typing import Any

from neutral_train.backend.contracts import Model
from neutral_train.errors import DataError
from neutral_train.utils.checks import check_bool, type_name

LABELS = "labels"
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class ModelCall:
    """Calls the model on its inputs. `unpack` spreads a dict whatever the signature says."""

    def __init__(self, model: Model, unpack: bool = False) -> None:
        self._model, self.unpack = model, check_bool("unpack_batch_dict", unpack)
        self._signature = model.signature()
        self._arguments = dict(self._signature.parameters) if self._signature else {}
        self._positional = [a for a in self._arguments.values() if a.kind in _POSITIONAL]
        self._takes_one = self._takes(1)
        self._is_spread: dict[tuple[Any, ...], bool] = {}

    def __call__(self, inputs: Any) -> Any:
        if self.spreads_dict(inputs):
            return self._model.forward(**inputs)
        if self.unpack:
            raise DataError(f"unpack_batch_dict needs a dict, but got {type_name(inputs)}.")
        if not self._takes_one and isinstance(inputs, Mapping):
            raise DataError(
                f"The batch has the keys {list(inputs)}, but {type(self._model.unwrapped).__name__}"
                f" takes {list(self._arguments)}. Make them agree, or pass step_fn to the Trainer."
            )
        if not self._takes_one and isinstance(inputs, (list, tuple)):
            return self._model.forward(*inputs)
        return self._model.forward(inputs)

    def spreads_dict(self, inputs: Any) -> bool:
        if not isinstance(inputs, Mapping):
            return False
        if (keys := tuple(inputs)) not in self._is_spread:
            self._is_spread[keys] = self.unpack or self._means_keywords(keys)
        return self._is_spread[keys]

    def _means_keywords(self, keys: Collection[Any]) -> bool:
        if not self._takes(keywords=keys):
            return False
        if not self._takes_one:
            return True
        first = next(iter(self._positional), None)
        if first is None or _is_declared_as("dict|mapping|encoding", first):
            return False
        # `forward(self, image)` may well read `image["image"]`, unless it says otherwise.
        is_no_dict = first.default is not first.empty or _is_declared_as("tensor|ndarray", first)
        return sum(key in self._arguments for key in keys) >= (1 if is_no_dict else 2)

    def without_unused_labels(self, inputs: Any) -> Any:
        """A model that takes its labels keeps them: a decoder's inputs may be made from them."""
        if not isinstance(inputs, Mapping) or LABELS not in inputs or self._takes(keywords=inputs):
            return inputs
        others = {key: value for key, value in inputs.items() if key != LABELS}
        return others if self.spreads_dict(others) else inputs

    def inputs_in(self, batch: Any) -> Any:
        """Return the part of a loader's batch that is the model's, with or without targets."""
        if not isinstance(batch, (list, tuple)) or not batch:
            return batch
        if self._takes_one or isinstance(batch[0], (list, tuple, Mapping)):
            return batch[0]
        return self._side_by_side(batch)

    def _side_by_side(self, batch: Sequence[Any]) -> Sequence[Any]:
        count = sum(argument.default is argument.empty for argument in self._positional)
        if len(batch) > count and self._takes(count + 1):
            raise DataError(
                f"Cannot tell whether the batch's item {count} is an input or a target. Put the "
                "inputs in a tuple of their own: ((first, second), target)."
            )
        return batch[:count]

    def _takes(self, count: int = 0, keywords: Collection[Any] = ()) -> bool:
        if self._signature is None:
            return count == 1
        try:
            self._signature.bind(*range(count), **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True


def _is_declared_as(pattern: str, argument: Parameter) -> bool:
    return re.search(pattern, str(argument.annotation), re.IGNORECASE) is not None
