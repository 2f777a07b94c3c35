"""Boxes read from an answer, and COCO's average precision (AP) on the 0 to 100 scale."""

import io
import json
import re
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np

from ..optional import require
from .answers import plain_words

SCALE = 1000
_THRESHOLDS = 10  # of IoU: 0.5, 0.55, ..., 0.95
_RECALLS = np.linspace(0, 1, 101)
_FARTHEST = 1e9


class Box(NamedTuple):
    label: str
    left: float
    top: float
    right: float
    bottom: float
    is_crowd: bool = False

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.right, self.bottom


class Matches(NamedTuple):
    """How one image's boxes fared."""

    objects: np.ndarray  # the class of each true box
    classes: np.ndarray  # the class of each box found
    hits: np.ndarray  # (boxes found, thresholds)
    counted: np.ndarray  # the same shape; False where a box fell on a crowd


def read_boxes(answer: str, classes: Sequence[str]) -> list[Box] | None:
    """The boxes of a JSON list, in a code fence or not. None if it cannot be parsed. Other classes are dropped."""
    start = re.search(r"\[\s*[{\]]|\{", answer)
    try:
        listed = json.JSONDecoder().raw_decode(answer, start.start())[0] if start else None
    except (ValueError, RecursionError):
        return None
    if listed is None:
        return None
    entries = [listed] if isinstance(listed, dict) else listed
    if not (boxes := [box for box in map(_box, entries) if box]) and entries:
        return None
    names = {**{plain_words(name): name for name in classes}, **{name: name for name in classes}}
    labels = [names.get(box.label, names.get(plain_words(box.label))) for box in boxes]
    return [box._replace(label=label) for box, label in zip(boxes, labels, strict=True) if label is not None]


def _box(entry: Any) -> Box | None:
    corners = entry.get("bbox_2d") if isinstance(entry, dict) and "label" in entry else None
    if not (isinstance(corners, list) and len(corners) == 4):
        return None
    is_sound = all(isinstance(corner, int | float) and abs(corner) < _FARTHEST for corner in corners)
    return Box(str(entry["label"]), *corners) if is_sound else None


def coco_precision(
    truth: Sequence[Sequence[Box]], found: Sequence[Sequence[Box]], classes: Sequence[str]
) -> tuple[float, list[Matches]]:
    """pycocotools' AP over these images, each box with a score of 1, and its matches. NaN with no true box."""
    with redirect_stdout(io.StringIO()):
        evaluator = require("pycocotools.cocoeval", "detection").COCOeval(
            _as_coco(truth, classes), _as_coco(found, classes), "bbox"
        )
        settings = evaluator.params
        settings.areaRng, settings.areaRngLbl, settings.maxDets = [[0, np.inf]], ["all"], [100]
        evaluator.evaluate()
        evaluator.accumulate()
    by_image: list[list[dict[str, Any]]] = [[] for _ in truth]
    for result in filter(None, evaluator.evalImgs):
        by_image[result["image_id"]].append(result)
    precision = evaluator.eval["precision"]
    defined = precision[precision > -1]
    return float(100 * defined.mean()) if defined.size else np.nan, list(map(_matches, by_image))


def _as_coco(boxes: Sequence[Sequence[Box]], classes: Sequence[str]) -> Any:
    places = {name: place for place, name in enumerate(classes)}
    annotations: list[dict[str, Any]] = []
    for image, listed in enumerate(boxes):
        for box in listed:
            width, height = max(0, box.right - box.left), max(0, box.bottom - box.top)
            annotations.append(
                {
                    "id": len(annotations) + 1,  # to pycocotools, 0 means unmatched
                    "image_id": image,
                    "category_id": places[box.label],
                    "bbox": [box.left, box.top, width, height],
                    "area": width * height,
                    "iscrowd": box.is_crowd,
                    "score": 1,
                }
            )
    coco = require("pycocotools.coco", "detection").COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(boxes))],
        "categories": [{"id": place} for place in places.values()],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _matches(results: Sequence[dict[str, Any]]) -> Matches:
    objects = [each["category_id"] for each in results for ignored in each["gtIgnore"] if not ignored]
    classes = [each["category_id"] for each in results for _ in each["dtIds"]]
    matched, ignored = (
        np.concatenate([np.zeros((0, _THRESHOLDS)), *(each[field].T for each in results)]) > 0
        for field in ("dtMatches", "dtIgnore")
    )
    return Matches(np.array(objects, dtype=int), np.array(classes, dtype=int), matched & ~ignored, ~ignored)


def resampled_precision(matches: Sequence[Matches], counts: np.ndarray) -> np.ndarray:
    """For each row of `counts`, the AP that pycocotools would give with each image repeated that many times.

    An image's matches do not depend on the other images, so only the curves are drawn again.
    """
    counts = np.asarray(counts, dtype=int)
    objects, classes, hits, counted = (np.concatenate(field) for field in zip(*matches, strict=True))
    object_images = np.repeat(np.arange(len(matches)), [len(each.objects) for each in matches])
    box_images = np.repeat(np.arange(len(matches)), [len(each.classes) for each in matches])
    total, present = np.zeros(len(counts)), np.zeros(len(counts))
    for label in np.unique(objects):
        wanted = counts[:, object_images[objects == label]].sum(1)
        present += wanted > 0
        own = classes == label
        if hits[own].any():
            total += _class_precision(hits[own], counted[own], box_images[own], counts, wanted)
    return np.where(present > 0, 100 * total / np.maximum(present, 1), np.nan)


def _class_precision(
    hits: np.ndarray, counted: np.ndarray, box_images: np.ndarray, counts: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    images, starts, sizes = np.unique(box_images, return_index=True, return_counts=True)
    values = np.zeros(len(counts))
    for row in np.flatnonzero(wanted):
        drawn = np.repeat(np.arange(len(images)), counts[row, images])
        lengths = sizes[drawn]
        order = np.arange(lengths.sum()) + np.repeat(starts[drawn] - (lengths.cumsum() - lengths), lengths)
        is_hit = hits[order]
        found = is_hit.cumsum(0)
        precision = found / np.maximum(counted[order].cumsum(0), 1)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        # The nth hit is the first to reach this many of the recall levels.
        levels = np.diff(np.searchsorted(_RECALLS, np.arange(1, wanted[row] + 1) / wanted[row], "right"), prepend=0)
        values[row] = (best_from_here[is_hit] * levels[found[is_hit] - 1]).sum() / (_THRESHOLDS * len(_RECALLS))
    return values
