"""Writes small folders of labelled images, as labelling tools do."""

import json
from pathlib import Path

from PIL import Image

BOX = (10, 5, 30, 25)


def image(path, size=(60, 40), mode="RGB", orientation=None):
    """Black, with BOX in white once it is upright."""
    picture = Image.new("RGB", size)
    picture.paste("white", BOX)
    options = {}
    if orientation:
        undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]
        picture, options["exif"] = picture.transpose(Image.Transpose(undo)), Image.Exif()
        options["exif"][0x0112] = orientation
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.convert(mode).save(path, **options)


def voc_text(objects=(("cat", BOX),), filename="", size=(60, 40), extra=""):
    def element(name, box):
        corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        inside = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners)
        return f"<object><name>{name}</name>{extra}<bndbox>{inside}</bndbox></object>\n"

    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    elements = "".join(element(*each) for each in objects)
    return f"<annotation>\n<filename>{filename}</filename>{stated}\n{elements}</annotation>\n"


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(content) if isinstance(content, dict) else content
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def voc(stem, **options):
    image(f"{stem}.jpg")
    write(f"{stem}.xml", voc_text(**options))


def coco(*names, **changes):
    box = {"category_id": 7, "bbox": [10, 5, 20, 20]} | changes
    return {
        "images": [
            {"id": n, "file_name": name, "width": 60, "height": 40} for n, name in enumerate(names)
        ],
        "annotations": [{"id": n, "image_id": n, **box} for n in range(len(names))],
        "categories": [{"id": 7, "name": "cat"}],
    }
