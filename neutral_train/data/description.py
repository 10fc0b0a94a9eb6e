"""Describes a loader's data, so that it can be told from other data. Reading it changes nothing."""

import itertools
import math
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import LoaderParts
from neutral_train.backend.registry import backend_of, backend_of_array, imported_backends
from neutral_train.backend.values import to_numpy
from neutral_train.data.array_dataset import ArrayDataset
from neutral_train.data.loader import Loader, settings_of
from neutral_train.data.loader_state import (
    LoaderGenerators,
    find_samplers,
    nested_objects,
    preserving_state,
    seed_all,
)
from neutral_train.data.sampling import parts_of
from neutral_train.utils.checksum import agree, checksum
from neutral_train.utils.nested import leaves

_MAX_VALUES = 2**24  # Of an array in memory. A larger one is read at evenly spaced rows.
_NUM_SAMPLES = 32  # Spread over the data set.
_MIN_SAMPLES = 8
_SECONDS_FOR_SAMPLES = 0.5
_MAX_SAMPLES_FOR_ALL = 4096
_SECONDS_FOR_ALL = 0.15

Sample = list[NDArray[Any] | None]


def loader_parts(loader: Any) -> LoaderParts | None:
    """Return None for a stream. A list of batches is its own dataset."""
    if isinstance(loader, Loader):
        return settings_of(loader)
    if type(loader) in (list, tuple):
        return LoaderParts(loader, shuffle=False)
    backend = backend_of(loader)
    return backend.loader_parts(loader) if backend else None


def wrapped_loaders(loader: Any) -> dict[str, LoaderParts]:
    """Find the loaders inside a progress bar, or in a wrapper that moves their batches."""
    return {
        path: found
        for path, part in nested_objects(loader).items()
        if (found := loader_parts(part))
    }


def describe_samplers(loader: Any) -> dict[str, Any]:
    """Return checksums of the indices that they choose from, and the weights that they draw by."""
    found = {}
    for sampler in {
        id(each): each for each in find_samplers(nested_objects(loader)).values()
    }.values():
        for name, held in getattr(sampler, "__dict__", {}).items():
            is_listed = isinstance(held, (list, range, np.ndarray)) or backend_of_array(held)
            values = _as_numbers(held) if is_listed and "data" not in name else None
            if values is not None and values.ndim == 1 and values.size:
                is_order = values.dtype.kind in "iu"  # It may have been shuffled.
                found[name] = checksum([np.sort(values) if is_order else values])
    return found


def name_samplers(parts: LoaderParts) -> str:
    """Say what chooses the samples, such as "BatchSampler, WeightedRandomSampler of 500"."""
    found = find_samplers(parts_of(parts.sampler)).values() if parts.shuffle is None else ()
    sizes = [getattr(each, "num_samples", None) for each in found]
    names = [
        type(each).__name__ + (f" of {size}" if type(size) is int else "")
        for each, size in zip(found, sizes, strict=True)
    ]
    return ", ".join(names) or "none"


def seeds_of(loader: Any) -> list[int]:
    """Those of its samplers, and of its and their generators."""
    samplers = find_samplers(nested_objects(loader)).values()
    generators: list[Any] = [getattr(each, "generator", None) for each in (loader, *samplers)]
    seeds = [getattr(each, "seed", None) for each in samplers]
    seeds += [each.initial_seed() for each in generators if hasattr(each, "initial_seed")]
    return [seed for seed in seeds if type(seed) is int]


def class_names(dataset: Any) -> list[str] | None:
    for part in (dataset, *nested_objects(dataset).values()):  # A wrapper may hide them.
        for name in ("classes", "synsets"):
            with suppress(Exception):
                if (names := list(getattr(part, name))) and all(isinstance(n, str) for n in names):
                    return list(map(str, names))
    return None


def describe_data(source: LoaderParts) -> dict[str, Any]:
    """Return the length and checksums. What cannot be read repeatably is left out."""
    dataset = source.dataset
    found: dict[str, Any] = {"length": len(dataset)}
    parts = nested_objects(dataset)
    subsets = [source.indices, *(p.indices for p in parts.values() if type(p).__name__ == "Subset")]
    if subsets := [to_numpy(indices) for indices in subsets if indices is not None]:
        found["subset"] = checksum(subsets)
    if (arrays := _arrays_of(dataset)) is not None:
        rows = (_as_numbers(a[:: math.prod(a.shape) // _MAX_VALUES + 1]) for a in arrays)
        whole = {f"part {n}": checksum([a]) for n, a in enumerate(rows) if a is not None}
        return found | {"contents": {"all": whole}}
    read = partial(_read_contents, dataset, LoaderGenerators(parts))
    with preserving_state(parts):
        if callable(getattr(dataset, "set_epoch", None)):
            dataset.set_epoch(0)
        contents = read() if _is_builtin_sequence(dataset) else _without_drawing(read)
    return found | {"contents": contents}


def _is_builtin_sequence(dataset: Any) -> bool:
    return type(dataset) in (list, tuple, range)


def _arrays_of(dataset: Any) -> list[Any] | None:
    if type(dataset) is ArrayDataset:
        return list(dataset[:])
    if isinstance(dataset, np.ndarray):
        return [dataset]
    backend = backend_of(dataset)
    return backend.dataset_arrays(dataset) if backend else None


def _without_drawing(work: Callable[[], Any]) -> Any:
    """Run `work` without using up the frameworks' random numbers."""
    for backend in imported_backends():
        work = partial(backend.arrays.with_own_rng, work)
    return work()


def _read_contents(dataset: Any, generators: LoaderGenerators) -> dict[str, Any]:
    started, length = time.monotonic(), len(dataset)
    is_builtin = _is_builtin_sequence(dataset)

    def read_once(index: int) -> Sample:
        if not is_builtin:
            seed_all(index, generators)
        return [_as_numbers(leaf) for leaf in leaves(dataset[index])]

    unrepeatable: set[int] = set()

    def read(index: int) -> Sample:
        sample = read_once(index)
        twice = () if is_builtin else itertools.zip_longest(sample, read_once(index))
        for n, pair in enumerate(twice):
            sums = [checksum([array]) for array in pair if array is not None]
            if len(sums) < 2 or not agree(*sums):
                unrepeatable.add(n)
        return sample

    sums: dict[str, dict[int, Any]] = {}
    size = 0  # Of the largest sample.
    for count, index in enumerate(_sample_indices(length)):
        if count >= _MIN_SAMPLES and time.monotonic() - started > _SECONDS_FOR_SAMPLES:
            break
        with suppress(Exception):  # A sample that fails is for the run to report, in its turn.
            sample = {n: array for n, array in enumerate(read(index)) if array is not None}
            sums[f"sample {index}"] = {n: checksum([a]) for n, a in sample.items()}
            size = max(size, sum(array.size for array in sample.values()))
    if _NUM_SAMPLES < length <= _MAX_SAMPLES_FOR_ALL and size * length < 2**23:
        with suppress(Exception):
            first, again = (_checksums_of_all(read_once, length) for _ in range(2))
            sums["all"] = {n: first[n] for n in {*first} & {*again} if agree(first[n], again[n])}
    return {
        name: {f"part {n}": each for n, each in by_part.items() if n not in unrepeatable}
        for name, by_part in sums.items()
    }


def _checksums_of_all(read: Callable[[int], Sample], length: int) -> dict[int, Any]:
    started, by_part = time.monotonic(), defaultdict(list)
    for index in range(length):
        if time.monotonic() - started > _SECONDS_FOR_ALL * (0.2 + index / length):
            return {}
        for n, array in enumerate(read(index)):
            if array is not None:
                by_part[n].append(array.flatten())
    return {n: checksum([np.concatenate(arrays)]) for n, arrays in by_part.items()}


def _sample_indices(length: int) -> list[int]:
    """Any first few of these cover the whole range, and share no period with sorted classes."""
    if length <= _NUM_SAMPLES:
        return list(range(length))
    golden = (5**0.5 - 1) / 2
    return list(dict.fromkeys(int(n * golden % 1 * length) for n in range(_NUM_SAMPLES)))


def _as_numbers(leaf: Any) -> NDArray[Any] | None:
    if isinstance(leaf, (str, os.PathLike)):  # Data may be staged in another folder on each node.
        text = str(leaf)
        leaf = (os.path.basename(text) if os.path.isabs(text) else text).encode(errors="replace")
    if isinstance(leaf, bytes):
        return np.array(zlib.crc32(leaf))
    with suppress(Exception):
        if (array := to_numpy(leaf)).dtype.kind in "biuf":
            return array
    return None
