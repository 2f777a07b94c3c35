"""True boxes, from COCO's JSON or from rows."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...data.rows import Row, as_list, text
from ...data.tables import Table, entries
from ...metrics.boxes import SCALE, Box
from .question import Question
from .row_task import blame, by_id, optional_id

_LABEL = ("label", "class", "class_name")
_CORNERS = (("xmin", "x1"), ("ymin", "y1"), ("xmax", "x2"), ("ymax", "y2"))
_OVERHANG = 0.05  # of the image's side, plus a pixel: published boxes do pass the edge a little


def read_coco(table: Table) -> Iterator[Question]:
    names = by_id(table, entries(table.document, "categories"), "id", lambda row: text(row.need("name")))
    images = by_id(
        table, entries(table.document, "images"), "id", lambda row: (text(row.need("file_name")), _size(row))
    )
    boxes = defaultdict(list)
    for row in entries(table.document, "annotations"):
        with blame(table, row):
            image, category = text(row.need("image_id")), text(row.need("category_id"))
            if image not in images or category not in names:
                raise TypeError(f"the image {image} or the category {category} is not listed")
            if len(bounds := list(map(_number, as_list(row.need("bbox")) or ()))) != 4:
                raise TypeError("its bbox is not [x, y, width, height]")
            corners = [*bounds[:2], bounds[0] + bounds[2], bounds[1] + bounds[3]]
            is_crowd = text(row.get("iscrowd") or 0).lower() in ("1", "true")
            boxes[image].append(_box(names[category], corners, images[image][1])._replace(is_crowd=is_crowd))
    # Roboflow's exports begin with a category that is only the others' parent.
    parents = {optional_id(row, "supercategory") for row in entries(table.document, "categories") if _has_parent(row)}
    parents -= {box.label for found in boxes.values() for box in found}
    classes = tuple(name for name in dict.fromkeys(names.values()) if name not in parents)
    for key, (name, _) in images.items():
        yield Question(name, "", (), options=classes, boxes=tuple(boxes[key]), id=key)


def beside(table: Table, questions: list[Question]) -> list[Question]:
    """Subsets reuse file names, so images that lie beside their annotations go by their whole paths."""
    folder = table.path and Path(os.path.abspath(table.path)).parent
    if folder is None or not any(os.path.isfile(folder / str(each.image)) for each in questions):
        return questions
    return [replace(each, image=(folder / str(each.image)).as_posix()) for each in questions]


def box_of(row: Row) -> Box:
    corners = [_number(row.need(*names)) for names in _CORNERS]
    return _box(text(row.need(*_LABEL)), corners, _size(row))


def _has_parent(row: Row) -> bool:
    return optional_id(row, "supercategory") not in ("", text(row.need("name")))


def _number(value: object) -> float:
    try:
        number = float(text(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise TypeError(f"{value!r:.60} is not a plain number such as 12.5")
    return number


def _size(row: Row) -> list[float]:
    size = [_number(row.need(side)) for side in ("width", "height")]
    if min(size) <= 0:
        raise TypeError("its width and height must be above 0")
    return size


def _box(label: str, corners: Sequence[float], size: list[float]) -> Box:
    """On the answers' scale. Stretching an axis changes no IoU."""
    left, top, right, bottom = (SCALE * corner / side for corner, side in zip(corners, size * 2, strict=True))
    if right < left or bottom < top:
        raise TypeError("its box ends before it starts")
    margins = [_OVERHANG * SCALE + SCALE / side for side in size]
    is_outside = any(
        start < -margin or end > SCALE + margin
        for start, end, margin in zip((left, top), (right, bottom), margins, strict=True)
    )
    if is_outside or left > SCALE or top > SCALE:
        shown = ", ".join(f"{corner:g}" for corner in corners)
        raise TypeError(f"its box with the corners {shown} lies outside its image of {size[0]:g} x {size[1]:g}")
    if 0 < min(corners[2:]) <= max(corners) <= 1 < min(size) / 16:
        raise TypeError("its box is in fractions of the image; give it in pixels")
    return Box(label, left, top, right, bottom)
