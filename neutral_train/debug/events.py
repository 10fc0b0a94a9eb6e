"""Reads TensorBoard's event files, every point of them."""

import io
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neutral_train.errors import DataError
from neutral_train.loggers.records import records
from neutral_train.utils.files import StrPath

_log = logging.getLogger("neutral_train")

# TensorFlow's numbers for types: NumPy's name, and the field that lists the values.
_TYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    4: ("u1", "int_val"),
    5: ("<i2", "int_val"),
    6: ("i1", "int_val"),
    9: ("<i8", "int64_val"),
    10: ("?", "bool_val"),
}
_STRING = 7


class Scalar(NamedTuple):
    step: int
    value: float
    wall_time: float


class Image(NamedTuple):
    step: int
    encoded: bytes  # The PNG, JPEG or GIF file.
    wall_time: float

    @property
    def value(self) -> NDArray[np.uint8]:
        """The pixels: height, width and, unless grey, channels."""
        from PIL import Image

        return np.asarray(Image.open(io.BytesIO(self.encoded)))


class Histogram(NamedTuple):
    step: int
    edges: NDArray[np.float64]  # One more than the counts.
    counts: NDArray[np.float64]
    wall_time: float


class Text(NamedTuple):
    step: int
    value: str
    wall_time: float


@dataclass
class Events:
    """The contents of TensorBoard event files. Each point also has its `step` and `wall_time`.

    Attributes:
        scalars: By tag, the points in the order that they were written. `value` is the number.
        images: Likewise. `value` is the pixels, and `encoded` the image file's bytes.
        histograms: Likewise, with `counts` and the bins' `edges`.
        texts: Likewise. `value` is the text.
        tags: Every tag, also those of kinds that are not read.
        damaged: The files that are cut short or have a gap.
    """

    scalars: dict[str, list[Scalar]] = field(default_factory=dict, repr=False)
    images: dict[str, list[Image]] = field(default_factory=dict, repr=False)
    histograms: dict[str, list[Histogram]] = field(default_factory=dict, repr=False)
    texts: dict[str, list[Text]] = field(default_factory=dict, repr=False)
    tags: list[str] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)


def read_events(path: StrPath) -> Events:
    """Read every point of TensorBoard event files, from any writer, without downsampling.

    Damaged records are skipped with a warning.

    Args:
        path: An event file, or a folder to search at any depth. Where several folders hold files,
            a tag starts with its folder's path. Runs in a "superseded" folder below it are left
            out.

    Returns:
        The scalars, images, histograms and texts.

    Raises:
        DataError: There is no event file at `path`, or one cannot be read.
    """
    root = Path(path)
    below = (f for f in root.rglob("*tfevents*") if "superseded" not in f.relative_to(root).parts)
    files = [root] if root.is_file() else [file for file in below if file.is_file()]
    if not files:
        problem = "holds no file named *tfevents*" if root.exists() else "does not exist"
        raise DataError(f"{root} {problem}. Give a run's folder or an event file.")
    folders = {file.parent for file in files}
    top = next(
        p for p in (files[0].parent, *files[0].parents) if all(f.is_relative_to(p) for f in folders)
    )
    reader = _EventReader()
    for file in sorted(files):
        reader.read(file, "".join(f"{part}/" for part in file.parent.relative_to(top).parts))
    reader.events.tags = list(reader.plugins)
    return reader.events


class _EventReader:
    def __init__(self) -> None:
        self.events = Events()
        self.plugins: dict[str, str] = {}  # By tag. Some writers name it only at the first point.

    def read(self, file: Path, prefix: str) -> None:
        from neutral_train.loggers.protocol import event_in

        try:
            content = file.read_bytes()
        except OSError as error:
            raise DataError(f"Cannot read {file}: {error.strerror}.") from error
        num_lost = 0
        for record, payload in records(content):
            event = event_in(payload)
            num_lost += len(record) * (event is None)
            for value in event.summary.value if event else ():
                self._add(prefix + value.tag, value, event)
        if num_lost and num_lost == len(content) and "tfevents" not in file.name:
            raise DataError(f"{file} is not a TensorBoard event file.")
        if num_lost:
            self.events.damaged.append(file)
            _log.warning("%s is cut short or damaged: %d bytes are passed over.", file, num_lost)

    def _add(self, tag: str, value: Any, event: Any) -> None:
        events, step, time = self.events, event.step, event.wall_time
        plugin = value.metadata.plugin_data.plugin_name or self.plugins.get(tag, "")
        self.plugins[tag] = plugin
        kind = value.WhichOneof("value")
        if kind == "simple_value":
            events.scalars.setdefault(tag, []).append(Scalar(step, value.simple_value, time))
        elif kind == "image":
            image = Image(step, value.image.encoded_image_string, time)
            events.images.setdefault(tag, []).append(image)
        elif kind == "histo":
            old = value.histo
            edges = np.clip([old.min, *old.bucket_limit], old.min, old.max)
            point = Histogram(step, edges, np.array(old.bucket), time)
            events.histograms.setdefault(tag, []).append(point)
        elif kind == "tensor":
            self._add_tensor(tag, plugin, value.tensor, step, time)

    def _add_tensor(self, tag: str, plugin: str, tensor: Any, step: int, time: float) -> None:
        events, numbers = self.events, _numbers(tensor)
        if plugin == "images":  # The width and the height come first.
            images = (Image(step, encoded, time) for encoded in tensor.string_val[2:])
            events.images.setdefault(tag, []).extend(images)
        elif plugin == "text" and tensor.dtype == _STRING:
            text = "\n".join(each.decode(errors="replace") for each in tensor.string_val)
            events.texts.setdefault(tag, []).append(Text(step, text, time))
        elif plugin == "histograms" and numbers is not None and numbers.size % 3 == 0:
            lefts, rights, counts = numbers.reshape(-1, 3).T
            point = Histogram(step, np.append(lefts, rights[-1:]), counts, time)
            events.histograms.setdefault(tag, []).append(point)
        elif plugin in ("scalars", "") and numbers is not None and numbers.size == 1:
            events.scalars.setdefault(tag, []).append(Scalar(step, numbers.item(), time))


def _numbers(tensor: Any) -> NDArray[np.float64] | None:
    if tensor.dtype not in _TYPES:
        return None
    dtype, listed = _TYPES[tensor.dtype]
    content = tensor.tensor_content
    values = np.frombuffer(content, dtype) if content else getattr(tensor, listed, ())
    return np.array(values, np.float64)
