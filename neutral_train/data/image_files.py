"""Opens an image, and says which one is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import Image, ImageFile

from neutral_train.backend.patching import attribute
from neutral_train.errors import DataError
from neutral_train.utils.limits import MOST_PIXELS


@contextmanager
def opened(source: Path | IO[bytes], place: str = "") -> Iterator[Image.Image]:
    """`place` says where bytes have come from."""
    try:
        # Importing GluonCV makes Pillow fill a file that is cut short with grey, and say nothing.
        with attribute(ImageFile, "LOAD_TRUNCATED_IMAGES", False), Image.open(source) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise DataError(
            f"The image {place or source} has over {MOST_PIXELS // 10**6} million pixels, which is "
            "the limit. Shrink it, or cut it into tiles."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(
            f"Cannot read the image {place or source}: {error}. Replace or remove it."
        ) from None
