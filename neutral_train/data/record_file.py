"""A dataset over an MXNet `.rec` file, without MXNet."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.data import recordio
from neutral_train.data.image_files import opened
from neutral_train.errors import DataError
from neutral_train.utils.files import StrPath

_Integers = NDArray[np.int64]


class RecordFile:
    """The images and labels of a RecordIO file, as `im2rec` and `mx.recordio.pack` write them.

    Sample i is `(image, label)`. The image is RGB, of uint8, in the layout HWC. The label is a
    float32 or a vector of them, as it was stored. For InsightFace's files, the tables are left out
    and the label is the identity, as an integer.

    Args:
        path: The `.rec` file. An `.idx` file beside it gives the order, and spares a pass over it.
        transform: `f(image, label)` returns the sample to use in their place.

    Raises:
        DataError: The file is cut short or damaged. The message gives the offset.
    """

    def __init__(
        self, path: StrPath, *, transform: Callable[[Any, Any], Any] | None = None
    ) -> None:
        self._path, self.transform = Path(path).expanduser().absolute(), transform
        index = self._path.with_suffix(".idx")
        if index == self._path:
            raise DataError(f"{path} is an index. Give the .rec file that lies beside it.")
        with self._open() as file:
            found = _by_index(file, index) if index.exists() else _by_scanning(file)
        self._offsets, self._is_of_faces = found
        if not len(self._offsets):
            raise DataError(f"{path} holds no samples.")

    def _open(self) -> IO[bytes]:
        """For each sample anew, so that workers share no position."""
        try:
            return self._path.open("rb")
        except OSError as error:
            raise DataError(f"Cannot read {self._path}: {error.strerror}.") from None

    def __len__(self) -> int:
        return len(self._offsets)

    def record(self, index: int) -> bytes:
        """Return the bytes of the record at `index`, for a file that holds other things."""
        with self._open() as file:
            return recordio.read(file, int(self._offsets[index]))

    def __getitem__(self, index: int) -> Any:
        labelled = recordio.unpack(self.record(index))
        place = f"at byte {self._offsets[index]} of {self._path}"
        if labelled is None:
            raise DataError(
                f"The record {place} is not a label and an image. It is damaged, or of another "
                "kind: `record(index)` gives its bytes."
            )
        with opened(io.BytesIO(labelled.content), place) as stored:
            if stored.mode.startswith("I"):  # 16 bits, which `convert` would clip, not scale.
                image = np.dstack([(np.asarray(stored) >> 8).astype(np.uint8)] * 3)
            else:
                image = np.array(stored.convert("RGB"))
        label = np.int64(labelled.label.flat[0]) if self._is_of_faces else labelled.label
        return (image, label) if self.transform is None else self.transform(image, label)


def _by_scanning(file: IO[bytes]) -> tuple[_Integers, bool]:
    """Return the samples' offsets, and whether the file is InsightFace's."""
    offsets = np.fromiter(recordio.offsets(file), np.int64)
    is_sample = np.diff(offsets, append=recordio.size_of(file)) > 2 * recordio.TABLE_ENTRY_BYTES
    for n in np.flatnonzero(~is_sample):
        is_sample[n] = not recordio.is_table_entry(recordio.read(file, int(offsets[n])))
    if is_sample.all() or not is_sample.any():
        return offsets, False
    return offsets[is_sample], True


def _by_index(file: IO[bytes], index: Path) -> tuple[_Integers, bool]:
    keys, offsets = _read_index(index)
    size = recordio.size_of(file)
    if (end := recordio.end_of(file, int(offsets.max()), size) if len(offsets) else 0) < size:
        raise DataError(
            f"{index} ends at byte {end} of {file.name}, which has {size}. It is cut short, or "
            "belongs to another file. Delete it to read every record."
        )
    if 0 in keys and recordio.is_table_entry(first := recordio.read(file, offsets[keys == 0][0])):
        header = recordio.unpack(first)
        assert header is not None
        is_image = (keys > 0) & (keys < int(header.label.flat[0]))
        return offsets[is_image][np.argsort(keys[is_image])], True
    return offsets, False


def _read_index(path: Path) -> tuple[_Integers, _Integers]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it is empty.
            columns = [("key", "i8"), ("offset", "u8")]
            rows = np.loadtxt(path, columns, comments=None, ndmin=1, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise DataError(
            f"{path} is not a list of keys and offsets: {error} Delete it to read without it."
        ) from None
    return rows["key"], np.minimum(rows["offset"], 2**62).astype(np.int64)
