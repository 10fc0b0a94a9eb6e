"""A confusion matrix: its totals, and its picture."""

from collections import Counter
from collections.abc import Mapping

from PIL import Image, ImageDraw

from neutral_train.utils.fonts import drawing_font

_MARGIN, _LONGEST_NAME = 8, 28
_DARK = (8, 69, 148)


def by_class(counts: Mapping[tuple[int, int], int]) -> dict[int, tuple[int, int]]:
    """Return the hits and the images of each class that has any."""
    totals: Counter[int] = Counter()
    for (truth, _), count in counts.items():
        totals[truth] += count
    return {
        truth: (counts.get((truth, truth), 0), total) for truth, total in sorted(totals.items())
    }


def draw_confusion(counts: Mapping[tuple[int, int], int], names: Mapping[int, str]) -> Image.Image:
    """`counts` go by the true class and the predicted one. Only the classes in `names` are drawn.

    A cell's shade is its share of the true class.
    """
    font, cell = drawing_font(14), 64 if len(names) <= 6 else 44
    short = [
        n if len(n) <= _LONGEST_NAME else f"{n[: _LONGEST_NAME - 3]}..." for n in names.values()
    ]
    start = 5 * _MARGIN + round(max(map(font.getlength, short)))
    side = start + cell * len(names) + _MARGIN

    def margin_with(title: str) -> Image.Image:
        margin = Image.new("RGB", (start, side - start - _MARGIN), "white")
        for row, name in enumerate(short):
            place = start - _MARGIN, (row + 0.5) * cell
            ImageDraw.Draw(margin).text(place, name, "black", font, "rm")
        strip = Image.new("RGB", (margin.height, 3 * _MARGIN), "white")
        ImageDraw.Draw(strip).text((strip.width / 2, strip.height / 2), title, "grey", font, "mm")
        margin.paste(strip.transpose(Image.Transpose.ROTATE_90))
        return margin

    picture = Image.new("RGB", (side, side), "white")
    picture.paste(margin_with("true"), (0, start))
    # Turned, its rows would run from right to left.
    short.reverse()
    picture.paste(margin_with("predicted").transpose(Image.Transpose.ROTATE_270), (start, 0))
    totals = {truth: total for truth, (_, total) in by_class(counts).items()}
    draw = ImageDraw.Draw(picture)
    for row, truth in enumerate(names):
        for column, guess in enumerate(names):
            count = counts.get((truth, guess), 0)
            strength = (count / totals[truth]) ** 0.5 if count else 0  # So that rare errors show.
            left, top = start + column * cell, start + row * cell
            shade = tuple(round(255 + strength * (each - 255)) for each in _DARK)
            draw.rectangle((left, top, left + cell, top + cell), shade, "lightgrey")
            if count:
                middle, ink = (
                    (left + cell / 2, top + cell / 2),
                    "white" if strength > 0.6 else "black",
                )
                draw.text(middle, str(count), ink, font, "mm")
    return picture
