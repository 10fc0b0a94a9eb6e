"""Finds fonts for the user's text in a picture."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from PIL import ImageFont

from neutral_train.utils.imports import require
from neutral_train.utils.text import printable

_log = logging.getLogger("neutral_train")

_DRAWING_FONTS = ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf")  # Pillow's own has few letters.


@cache
def drawing_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _DRAWING_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


@contextmanager
def fonts_for(texts: Iterable[str]) -> Iterator[None]:
    """Figures that are made and saved inside use any installed font that has the characters."""
    matplotlib = require("matplotlib", "plot", "plot")
    fonts = require("matplotlib.font_manager", "plot", "plot")
    families = list(matplotlib.rcParams["font.family"])
    missing = {each for text in texts for each in printable(text) if not each.isascii()}
    regular = (f for f in fonts.fontManager.ttflist if "Last Resort" not in f.name)
    for name, file in [
        (None, fonts.findfont(fonts.FontProperties())),
        *((f.name, f.fname) for f in regular),
    ]:
        if not missing:
            break
        with suppress(OSError, RuntimeError):  # The list may be stale.
            has = fonts.get_font(file).get_char_index
            if found := {each for each in missing if has(ord(each))}:
                missing -= found
                families += [name] if name else []
    if missing:
        _log.warning(
            "No installed font has %s, so boxes are drawn. Install one, such as Noto Sans CJK, "
            "and delete matplotlib's list of fonts in %s.",
            *("".join(sorted(missing)[:10]), matplotlib.get_cachedir()),
        )
    with matplotlib.rc_context({"font.family": families}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield
