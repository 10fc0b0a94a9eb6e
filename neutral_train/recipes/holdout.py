"""Which images are held out, and whether they are truly new to the model."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import neutral_train as nt
from neutral_train.errors import CheckpointError, DataError
from neutral_train.recipes.config import Config
from neutral_train.recipes.images import Source


def held_out_by_name(
    names: Sequence[Path], classes: Sequence[Collection[Hashable]], holdout: float
) -> set[int]:
    """Return the indices to hold out. `classes` holds those of each image.

    An image's side depends on its name alone. There are two exceptions, each of one image: every
    class keeps something to train on, and something is held out if any can be spared.
    """
    spelt = (unicodedata.normalize("NFC", name.as_posix()) for name in names)
    draws = [_digest(name.encode(errors="surrogateescape")) / 2**63 for name in spelt]
    order = sorted(range(len(names)), key=draws.__getitem__)
    held = {index for index in order if draws[index] < holdout}
    to_train_on = Counter(c for index in order if index not in held for c in set(classes[index]))
    for index in reversed(order):
        if index in held and not all(to_train_on[c] for c in classes[index]):
            held.remove(index)
            to_train_on.update(set(classes[index]))
    if holdout and not any(classes[index] for index in held):
        spare = (n for n in order if classes[n] and all(to_train_on[c] > 1 for c in classes[n]))
        held.update(islice(spare, 1))
    return held


def may_choose_checkpoint(split: str) -> bool:
    """A test split's score is the one that gets reported, and choosing by it would raise it."""
    return not re.search("test|t10k", split.lower())


def fingerprint(path: Source) -> int:
    """A number that copies of an image share, and that tells nothing of its name or place."""
    try:
        return _digest(path.read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read the image {error.filename}: {error.strerror}.") from None


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big") >> 1


class SplitByName(nt.HookBase):
    """Marks a checkpoint as one whose run held images out by name. Its name is its key there.

    Runs without the mark held out a fixed count. They keep that split, or they would be scored on
    images that they have been trained on.
    """

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


def splits_by_name(config: Config) -> bool:
    """False if the run continues from a checkpoint that lacks the mark."""
    by_name = True
    if not config.fresh:
        with suppress(CheckpointError):  # There is none, or the Trainer will report it.
            source = config.resume or Path(config.work_dir, "checkpoints")
            by_name = SplitByName.__name__ in nt.read_checkpoint(source).hooks
    return all(nt.all_gather(by_name))  # Not every rank need see the folder.
