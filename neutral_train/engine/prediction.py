"""One batch through a model, for its outputs alone."""

from typing import Any

from neutral_train.backend.registry import backend_of_model
from neutral_train.engine.objective import call_model
from neutral_train.engine.placement import Placement
from neutral_train.utils.nested import map_leaves


def predict(model: Any, inputs: Any, *, unpack_batch_dict: bool = False) -> Any:
    """Return `model(inputs)` as NumPy arrays, computed in evaluation mode without gradients.

    Args:
        model: A `torch.nn.Module` or a Gluon block.
        inputs: One batch. It may hold NumPy arrays, and follows the model to its device.
        unpack_batch_dict: Call `model(**inputs)` rather than `model(inputs)`.
    """
    backend = backend_of_model(model)
    arrays, wrapped = backend.arrays, backend.model(model)
    placed = Placement.for_model(arrays, wrapped)(inputs)
    with wrapped.evaluating(), arrays.no_gradients():
        output = call_model(wrapped, placed, unpack_batch_dict)
    # A copy, because a compiled model writes its next output into the same memory.
    return map_leaves(lambda x: arrays.to_numpy(x).copy() if arrays.is_array(x) else x, output)
