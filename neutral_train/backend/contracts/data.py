"""What the core needs to know of a framework's own loaders."""

from typing import Any, NamedTuple


class LoaderParts(NamedTuple):
    """A loader that takes its samples from `dataset` by index."""

    dataset: Any
    batch_size: int | None = None
    shuffle: bool | None = None  # None: a sampler of another kind chooses, perhaps by rank.
    drop_last: bool = False
    indices: Any = None  # The only samples that it takes, if not all.
    collate: Any = None  # The function that makes a batch of the samples.
