"""A batch or a whole loader through a model, for its outputs alone."""

from collections.abc import Iterable, Iterator
from typing import Any

from neutral_train.backend.contracts import Arrays, Model
from neutral_train.backend.registry import backend_of, backend_of_array, backend_of_model
from neutral_train.data import Loader
from neutral_train.data.description import wrapped_loaders
from neutral_train.distributed.communicator import LocalCommunicator
from neutral_train.engine.batch_weight import count_samples
from neutral_train.engine.joined_outputs import Outputs, join, without_caches
from neutral_train.engine.lockstep import in_lockstep
from neutral_train.engine.model_call import ModelCall
from neutral_train.engine.ordered_pass import ordered_pass
from neutral_train.engine.placement import Placement
from neutral_train.engine.shared_call import ranks_that_call
from neutral_train.errors import DataError
from neutral_train.utils.nested import children, map_leaves


def predict(model: Any, inputs: Any, *, unpack_batch_dict: bool = False) -> Any:
    """Return the model's outputs as NumPy arrays, computed in evaluation mode without gradients.

    A loader's outputs are joined on their first axis, in the data set's order even if it shuffles.
    Lengths that differ between batches are padded at the end with -100. A batch's loss and a
    language model's cache are left out. Where every rank makes this call on the same data, each
    computes its share and all get the whole result.

    Args:
        model: A `torch.nn.Module` or a Gluon block.
        inputs: One batch of inputs; or a Loader, a DataLoader or an iterator of batches, which
            may hold targets too. Arrays may be NumPy's, and follow the model to its device.
        unpack_batch_dict: Call `model(**inputs)`, whatever the model's signature.

    Example:
        loader = nt.data.Loader(np.random.rand(10, 4), 4)
        assert nt.predict(nn.Linear(4, 2), loader).shape == (10, 2)
    """
    backend = backend_of_model(model)
    arrays, wrapped = backend.arrays, backend.inference_model(model)
    call, place = ModelCall(wrapped, unpack_batch_dict), Placement.for_model(arrays, wrapped)
    with wrapped.evaluating(), arrays.no_gradients():
        if not _is_loader(inputs, call):
            with in_lockstep(wrapped, arrays):
                return _on_host(arrays, call(call.without_unused_labels(place(inputs))))
        with ranks_that_call("predict", inputs) as (ranks, purpose):
            return _over_a_loader(wrapped, arrays, call, place, inputs, ranks, purpose)


def _is_loader(inputs: Any, call: ModelCall) -> bool:
    if isinstance(inputs, (Loader, Iterator)):
        return True
    if isinstance(inputs, list):  # A list is one batch, unless each item is all of the arguments.
        return bool(inputs) and all(
            call.spreads_dict(call.without_unused_labels(x)) for x in inputs
        )
    if backend_of_array(inputs) or children(inputs) is not None or not isinstance(inputs, Iterable):
        return False
    backend = backend_of(inputs)
    return bool((backend and backend.samplers(inputs)) or wrapped_loaders(inputs))


def _over_a_loader(
    model: Model,
    arrays: Arrays,
    call: ModelCall,
    place: Placement,
    loader: Any,
    ranks: LocalCommunicator,
    purpose: str,
) -> Any:
    found: list[Outputs] = []
    with ranks.failing_together(), in_lockstep(model, arrays):
        batches, is_shared = ordered_pass(loader, ranks, purpose)
        for indices, batch in batches:
            inputs = call.without_unused_labels(call.inputs_in(place(batch)))
            if indices is None:
                start = found[-1].indices[-1] + 1 if found else 0
                indices = range(start, start + count_samples(inputs))
            found.append(Outputs(indices, _on_host(arrays, without_caches(call(inputs)))))
            if len(found) == 1:
                join(found)  # What cannot be joined is refused now, not after the whole set.
    everyone = ranks.exchange(found if is_shared else [], f"the end of {purpose}")
    if is_shared:
        found = [each for theirs in everyone for each in theirs]
    if not found:
        raise DataError("The loader gave no batch. A generator runs only once.")
    return join(found)


def _on_host(arrays: Arrays, output: Any) -> Any:
    # A copy, because a compiled model writes its next output into the same memory.
    return map_leaves(lambda x: arrays.to_numpy(x).copy() if arrays.is_array(x) else x, output)
