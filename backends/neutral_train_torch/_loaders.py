"""What resuming and evaluating need to know about PyTorch's DataLoader."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from neutral_train.backend._patching import attribute


def parts(loader: object) -> list[Any]:
    if not isinstance(loader, DataLoader):
        return []
    batches = loader.batch_sampler
    return [loader.sampler, batches, getattr(batches, "sampler", None), loader.dataset]


def own_generators(loader: object) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in (loader, *parts(loader)))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


@contextmanager
def without_padding(loader: object) -> Iterator[None]:
    sampler: Any = next((part for part in parts(loader) if type(part) is DistributedSampler), None)
    if sampler is None:
        yield
        return
    total = len(sampler.dataset)
    own = len(range(sampler.rank, total, sampler.num_replicas))
    with attribute(sampler, "total_size", total), attribute(sampler, "num_samples", own):
        yield


def caveat(loader: object) -> str | None:
    if isinstance(getattr(loader, "dataset", loader), IterableDataset):
        return (
            "an IterableDataset has no position to save, so its pass is run again from the start."
        )
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        return "persistent workers keep random state that cannot be saved."
    return None
