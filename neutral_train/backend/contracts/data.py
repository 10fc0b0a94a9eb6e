"""What the core needs to know of a framework's own loaders."""

from typing import Any, NamedTuple


class LoaderParts(NamedTuple):
    """A loader that takes its samples from `dataset` by index.

    Args:
        dataset: What the samples come from.
        batch_size: None if it is not known.
        shuffle: None if a sampler of another kind chooses, perhaps by rank.
        drop_last: Whether an incomplete last batch is left out.
        indices: The only samples that it takes, if not all.
        collate: The function that makes a batch of the samples.
        sampler: What yields the indices. For a native loader, those of a batch at a time.
    """

    dataset: Any
    batch_size: int | None = None
    shuffle: bool | None = None
    drop_last: bool = False
    indices: Any = None
    collate: Any = None
    sampler: Any = None
