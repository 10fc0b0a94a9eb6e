"""Crops BCCD's cells into class folders, split as its photographs are: bccd_cells.py BCCD OUT."""

import sys
from pathlib import Path

from neutral_train.recipes.centernet.reading import read_folder

source, target = sys.argv[1:]
data = read_folder("auto", source)
for split, images in (("train", data.train), ("test", data.val)):
    for each in images:
        photo = each.open()
        for number, (label, box) in enumerate(zip(each.labels, each.boxes, strict=True)):
            folder = Path(target, split, data.classes[label])
            folder.mkdir(parents=True, exist_ok=True)
            cell = photo.crop(box.round().tolist())
            cell.save(folder / f"{each.source.stem}_{number}.jpg", quality=95)
