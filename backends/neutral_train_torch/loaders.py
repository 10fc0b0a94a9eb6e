"""What resuming and evaluating need to know about PyTorch's DataLoader."""

import copy
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from neutral_train.backend.contracts import LoaderParts
from neutral_train.backend.helpers import attribute


def samplers(loader: object) -> list[Any]:
    if not isinstance(loader, DataLoader):
        return []
    batches = loader.batch_sampler
    return [loader.sampler, batches, getattr(batches, "sampler", None), loader.dataset]


def loader_parts(loader: Any) -> LoaderParts | None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    batches: Any = loader.batch_sampler
    if not isinstance(loader.dataset, Sized):
        return None
    found = LoaderParts(loader.dataset, getattr(batches, "batch_size", None))
    chooser = loader.sampler if batches is None else batches  # With batch_size=None.
    found = found._replace(collate=loader.collate_fn, sampler=chooser)
    if type(batches) is not BatchSampler or type(loader).__iter__ is not DataLoader.__iter__:
        return found
    sampler: Any = batches.sampler
    found = found._replace(drop_last=batches.drop_last)
    if type(sampler) is SubsetRandomSampler:
        return found._replace(shuffle=True, indices=sampler.indices)
    if isinstance(sampler, (list, tuple, range, np.ndarray, torch.Tensor)):
        return found._replace(shuffle=False, indices=sampler)
    is_plain = type(sampler) in (SequentialSampler, RandomSampler) and not (
        getattr(sampler, "replacement", False) or len(sampler) != len(loader.dataset)
    )
    return found._replace(shuffle=type(sampler) is RandomSampler) if is_plain else found


def with_batch_sampler(loader: Any, sampler: Iterable[list[int]]) -> Any:
    if type(loader).__iter__ is not DataLoader.__iter__:
        return None
    copied, name = copy.copy(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(copied).update({name: sampler, "_iterator": None})  # Past DataLoader's __setattr__.
    return copied


def _generators(loader: object) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in (loader, *samplers(loader)))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def dataset_arrays(dataset: object) -> list[torch.Tensor] | None:
    return list(dataset.tensors) if type(dataset) is torch.utils.data.TensorDataset else None


def loader_state(loader: object) -> list[NDArray[np.uint8]]:
    return [generator.get_state().numpy() for generator in _generators(loader)]


def load_loader_state(loader: object, state: list[NDArray[np.uint8]]) -> None:
    for generator, values in zip(_generators(loader), state, strict=False):
        generator.set_state(torch.tensor(values))


@contextmanager
def without_padding(loader: object) -> Iterator[None]:
    sampler: Any = next(
        (part for part in (loader, *samplers(loader)) if type(part) is DistributedSampler), None
    )
    if sampler is None:
        yield
        return
    total = len(sampler.dataset)
    own = len(range(sampler.rank, total, sampler.num_replicas))
    with attribute(sampler, "total_size", total), attribute(sampler, "num_samples", own):
        yield


def loader_caveat(loader: object) -> str | None:
    if isinstance(getattr(loader, "dataset", loader), IterableDataset):
        return (
            "an IterableDataset has no position to save, so its pass is run again from the start."
        )
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        return "persistent workers keep random state that cannot be saved."
    return None
