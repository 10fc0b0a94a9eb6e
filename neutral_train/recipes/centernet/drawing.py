"""Pictures of detections and heatmaps."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from neutral_train.recipes.centernet.boxes import Array, Detections
from neutral_train.utils.fonts import drawing_font
from neutral_train.utils.text import printable


def _colour(label: int) -> tuple[int, ...]:
    """Steps of the golden angle keep any number of neighbours apart."""
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb((0.14 + label * 0.382) % 1, 0.75, 1))


def draw_boxes(image: Image.Image, found: Detections, classes: Sequence[str]) -> Image.Image:
    picture = image.copy()
    draw, unit = ImageDraw.Draw(picture), max(1.0, max(image.size) / 400)
    font = drawing_font(round(max(9, 7.5 * unit)))
    best_last = list(zip(*found, strict=True))[::-1]
    for box, _, label in best_last:
        draw.rectangle(box.tolist(), outline=_colour(label), width=round(unit))
    for box, score, label in best_last:
        text = f"{printable(classes[label])} {score:.2f}"
        _, _, width, height = font.getbbox(text)
        left, top = max(0, min(box[0], image.width - width - 2)), max(0, box[1] - height - 2)
        draw.rectangle((left, top, left + width + 2, top + height + 1), _colour(label))
        draw.text((left + 1, top), text, "black", font)
    return picture


def draw_heatmap(image: Image.Image, heatmap: Array) -> Image.Image:
    """Lay each cell's likeliest class, in its colour, over the dimmed image."""
    colours = np.array([_colour(label) for label in range(len(heatmap))], np.uint8)
    layer = Image.fromarray(colours[heatmap.argmax(axis=0)]).resize(
        image.size, Image.Resampling.NEAREST
    )
    strength = Image.fromarray((np.sqrt(heatmap.max(axis=0)) * 255).astype(np.uint8))
    dimmed = image.convert("L").point(lambda value: value // 3).convert("RGB")
    return Image.composite(layer, dimmed, strength.resize(image.size, Image.Resampling.BILINEAR))
