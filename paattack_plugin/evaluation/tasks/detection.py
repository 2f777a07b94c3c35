import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...data.rows import LayoutError, Row, as_list, class_spellings, text
from ...data.tables import Source, Table, entries
from ...metrics.detection import SCALE, Box, Matches, coco_precision, read_boxes, resampled_precision
from ...optional import require
from .question import Answered, Question
from .row_task import RowTask, blame, by_id, has_fields
from .task import Scored

PROMPT = (
    "Locate every instance of these classes: {}. Answer with a JSON list of "
    '{{"bbox_2d": [x1, y1, x2, y2], "label": "class"}}, with coordinates from 0 to 1000.'
)
_LABEL = ("label", "class", "class_name")


class Detection(RowTask):
    """Each file is a subset with its own classes, and the score is the mean over the subsets, as for ODinW."""

    name = "detection"
    metric = "COCO AP"
    layout = "COCO's boxes file, or rows with image, width, height, label, xmin, ymin, xmax and ymax"
    max_new_tokens = 2048
    broken_at = 10  # what is left when every box fits at an IoU of 0.5 and no better
    has_ids = False

    def read(self, *files: Source) -> Iterable[Question]:
        require("pycocotools", "detection")
        self._row_ids = map(str, itertools.count())
        return super().read(*files)

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        corners = [
            _number(row.need(*names)) for names in (("xmin", "x1"), ("ymin", "y1"), ("xmax", "x2"), ("ymax", "y2"))
        ]
        return Question(image, "", (), boxes=(_box(text(row.need(*_LABEL)), corners, _size(row)),))

    def read_table(self, table: Table) -> Iterable[Question]:
        if has_fields(table, "images"):
            questions = list(_read_coco(table))
        else:
            boxes: dict[tuple[str, str], list[Box]] = defaultdict(list)
            rows = list(super().read_table(table))
            spelled = class_spellings(each.boxes[0].label for each in rows)
            for each in rows:
                boxes[each.split, str(each.image)] += [box._replace(label=spelled[box.label]) for box in each.boxes]
            classes = tuple(sorted(set(spelled.values())))
            questions = [
                Question(image, "", (), options=classes, split=split, boxes=tuple(found), id=next(self._row_ids))
                for (split, image), found in boxes.items()
            ]
        if not any(question.boxes for question in questions):
            raise LayoutError(f"{table} holds no boxes")
        prompt = PROMPT.format(", ".join(questions[0].options))
        return [
            replace(each, prompt=prompt, references=(_as_answer(each.boxes, 2),)) for each in _beside(table, questions)
        ]

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        raise NotImplementedError("AP does not add up over images; use `scored`.")

    def scored(self, answered: Answered) -> Scored:
        images = list(answered)
        places = {image: place for place, image in enumerate(images)}
        subsets = []
        for pairs in _subsets(answered):
            score, matches = _evaluate(pairs)
            subsets.append((score, matches, [places[image] for image, _, _ in pairs]))

        def resample(counts: np.ndarray) -> np.ndarray:
            return _mean(np.array([resampled_precision(matches, counts[:, own]) for _, matches, own in subsets]))

        return Scored(images, float(_mean(np.array([score for score, _, _ in subsets]))), {}, resample)

    def worst(self, alternatives: Sequence[Answered]) -> Answered:
        """Each subset starts from its lowest AP, and an image takes another answer wherever that lowers it further."""
        picked = {}
        for subset in zip(*map(_subsets, alternatives), strict=True):
            scores, matches = zip(*map(_evaluate, subset), strict=True)
            chosen = [int(np.argmin(np.nan_to_num(scores)))] * len(subset[0])
            once = np.ones((1, len(chosen)), dtype=int)
            for place, current in enumerate(chosen):
                mixed = [matches[each][index] for index, each in enumerate(chosen)]
                trials = [[*mixed[:place], each[place], *mixed[place + 1 :]] for each in matches]
                values = [resampled_precision(trial, once)[0] for trial in trials]
                chosen[place] = int(np.argmin(values)) if min(values) < values[current] else current
                image, question, answer = subset[chosen[place]][place]
                picked[image, question] = answer
        return {image: [(each, picked[image, each]) for each, _ in pairs] for image, pairs in alternatives[0].items()}

    def is_readable(self, question: Question, answer: str) -> bool:
        return read_boxes(answer, question.options) is not None

    def is_right(self, question: Question, answer: str) -> bool:
        """Every object is found at an IoU of 0.5, and nothing else."""
        (matches,) = _evaluate([("", question, answer)])[1]
        found, counted = matches.hits[:, 0], matches.counted[:, 0]
        return self.is_readable(question, answer) and bool(found.sum() == counted.sum() == len(matches.objects))

    def target(self, question: Question) -> str:
        return _as_answer(question.boxes, None)

    def credited(self, question: Question) -> tuple[str, ...]:
        return (self.target(question),)

    def judge(self, asked: Mapping[str, Sequence[Question]]) -> Callable[[Question, str], float]:
        def score(question: Question, answer: str) -> float:
            precision = _evaluate([("", question, answer)])[0]  # NaN with no object to find
            return 100.0 * self.is_right(question, answer) if math.isnan(precision) else precision

        return score


def _read_coco(table: Table) -> Iterator[Question]:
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
    classes = tuple(dict.fromkeys(names.values()))
    for key, (name, _) in images.items():
        yield Question(name, "", (), options=classes, boxes=tuple(boxes[key]), id=key)


def _beside(table: Table, questions: list[Question]) -> list[Question]:
    """Subsets reuse file names, so images that lie beside their annotations go by their whole paths."""
    folder = table.path and Path(os.path.abspath(table.path)).parent
    if folder is None or not any(os.path.isfile(folder / str(each.image)) for each in questions):
        return questions
    return [replace(each, image=(folder / str(each.image)).as_posix()) for each in questions]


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
    return Box(label, left, top, right, bottom)


def _as_answer(boxes: Iterable[Box], digits: int | None) -> str:
    listed = [
        {"bbox_2d": [round(corner, digits) for corner in box.corners], "label": box.label}
        for box in boxes
        if not box.is_crowd
    ]
    return json.dumps(listed, ensure_ascii=False)


def _subsets(answered: Answered) -> list[list[tuple[str, Question, str]]]:
    """In the order of their ids, by which COCO ranks boxes of equal score."""
    found = defaultdict(list)
    for image, pairs in answered.items():
        for question, answer in pairs:
            found[question.split].append((image, question, answer))
    return [sorted(found[split], key=lambda each: (len(each[1].id), each[1].id)) for split in sorted(found)]


def _evaluate(subset: Sequence[tuple[str, Question, str]]) -> tuple[float, list[Matches]]:
    classes = sorted({name for _, question, _ in subset for name in question.options})
    found = [read_boxes(answer, question.options) or [] for _, question, answer in subset]
    return coco_precision([question.boxes for _, question, _ in subset], found, classes)


def _mean(scores: np.ndarray) -> np.ndarray:
    """Over the subsets that have an object in the sample."""
    return np.nansum(scores, axis=0) / np.maximum(1, (~np.isnan(scores)).sum(0))
