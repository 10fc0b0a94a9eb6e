"""Generated pictures of shapes, to try the recipe without any data."""

import numpy as np
from PIL import Image, ImageDraw

from neutral_train.recipes.centernet.boxes import DetectionData, LabelledImage, area, iou
from neutral_train.utils.checks import BadArgument, check_int

_CLASSES = ["disc", "square", "triangle"]
_SIZE = (144, 192)


def generate_shapes(count: int = 96, smallest: int = 20, largest: int = 49) -> DetectionData:
    """`count` pictures to train on, and a quarter as many to score. They never change."""
    count, smallest = check_int("count", count, 1), check_int("smallest", smallest, 2)
    if check_int("largest", largest, smallest) >= min(_SIZE):
        raise BadArgument(f"largest must be below the pictures' height, {min(_SIZE)}.", "largest")
    seeds = range(0, 2 * count, 2), range(1, 2 * max(1, count // 4), 2)
    train, val = ([_picture(seed, smallest, largest) for seed in each] for each in seeds)
    return DetectionData(list(_CLASSES), train, val, "Generated shapes, as data.root is not set")


def _picture(seed: int, smallest: int, largest: int) -> LabelledImage:
    random = np.random.RandomState(seed)
    image = Image.fromarray(random.randint(0, 70, (*_SIZE, 3), np.uint8))
    draw, boxes, labels = ImageDraw.Draw(image), np.zeros((0, 4)), []
    for _ in range(random.randint(1, 7)):
        side = random.randint(smallest, largest + 1)
        left, top = (random.randint(0, length - side) for length in _SIZE[::-1])
        box = np.array([[left, top, left + side, top + side]], np.float64)
        if iou(box, boxes).any():
            continue
        label = random.randint(len(_CLASSES))
        colour = tuple((random.randint(40, 130, 3) + 125 * (np.arange(3) == label)).tolist())
        right, bottom = left + side - 1, top + side - 1  # Pillow draws the last pixel as well.
        if _CLASSES[label] == "triangle":
            draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        else:
            shape = draw.ellipse if _CLASSES[label] == "disc" else draw.rectangle
            shape((left, top, right, bottom), colour)
        boxes = np.concatenate([boxes, box])
        labels.append(label)
    never = np.zeros(len(boxes), bool)
    return LabelledImage(image, _SIZE, boxes, np.array(labels), never, never, area(boxes))
