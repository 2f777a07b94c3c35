import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ...box_scales import BOX_SCALES, COMMON_SCALE, far_edge
from ...data.rows import LayoutError, Row, class_spellings
from ...data.tables import Source, Table
from ...metrics.average_precision import Matches, Ranking, lowest_mixture, match_boxes
from ...metrics.boxes import SCALE, Box, read_boxes
from .box_files import beside, box_of, read_coco
from .question import Answered, Question
from .row_task import RowTask, has_fields
from .task import Scored

PROMPT = (
    "Locate every instance of these classes: {}. Answer with a JSON list of "
    '{{"bbox_2d": [x1, y1, x2, y2], "label": "class"}}, with coordinates from 0 to 1000.'
)
_SCALE_SAMPLE = 200  # answers, which are plenty to tell one scale from another


class Detection(RowTask):
    """Each file is a subset with its own classes, and the score is the mean over the subsets, as for ODinW."""

    name = "detection"
    metric = "COCO AP"
    layout = "COCO's boxes file, or rows with image, width, height, label, xmin, ymin, xmax and ymax"
    max_new_tokens = 2048
    broken_at = 10  # what is left when every box fits at an IoU of 0.5 and no better
    has_ids = False
    may_leave_out = False

    def read(self, *files: Source) -> Iterable[Question]:
        self._row_ids = map(str, itertools.count())
        return super().read(*files)

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        return Question(image, "", (), boxes=(box_of(row),))

    def read_table(self, table: Table) -> Iterable[Question]:
        if has_fields(table, "images"):
            questions = list(read_coco(table))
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
            replace(each, prompt=prompt, references=(_as_answer(each.boxes, 2),)) for each in beside(table, questions)
        ]

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        raise NotImplementedError("AP does not add up over images; use `scored`.")

    def scored(self, answered: Answered) -> Scored:
        places = {image: place for place, image in enumerate(answered)}
        subsets = [
            (Ranking(_matches(subset)), [places[image] for image, _, _ in subset]) for subset in _subsets(answered)
        ]

        def resample(counts: np.ndarray) -> np.ndarray:
            return _mean(np.array([ranking.precision(counts[:, own]) for ranking, own in subsets]))

        return Scored(list(places), float(resample(np.ones((1, len(places))))[0]), {}, resample)

    def worst(self, alternatives: Sequence[Answered]) -> Answered:
        picked = {}
        for subsets in zip(*map(_subsets, alternatives), strict=True):
            for place, alternative in enumerate(lowest_mixture(list(map(_matches, subsets)))):
                image, question, answer = subsets[alternative][place]
                picked[image, question] = answer
        return {image: [(each, picked[image, each]) for each, _ in pairs] for image, pairs in alternatives[0].items()}

    def is_readable(self, question: Question, answer: str) -> bool:
        return _read(question.boxes, question.options, answer)[0]

    def is_right(self, question: Question, answer: str) -> bool:
        """Every object is found at an IoU of 0.5, and nothing else."""
        is_readable, matches = _read(question.boxes, question.options, answer)
        hits = [match.hits & 1 for match in matches.found if not match.on_crowd & 1]
        return is_readable and sum(hits) == len(hits) == len(matches.objects)

    def target(self, question: Question) -> str:
        return _as_answer(question.boxes, None)

    def credited(self, question: Question) -> tuple[str, ...]:
        return (self.target(question),)

    def judge(self, asked: Mapping[str, Sequence[Question]]) -> Callable[[Question, str], float]:
        def score(question: Question, answer: str) -> float:
            (precision,) = Ranking(_matches([("", question, answer)])).precision()  # NaN with no object to find
            return 100.0 * self.is_right(question, answer) if np.isnan(precision) else float(precision)

        return score

    def on_common_scale(self, question: Question, answer: str, box_scale: str, seen: tuple[int, int]) -> str:
        if box_scale not in BOX_SCALES:
            raise ValueError(f"The box scale must be one of {', '.join(map(repr, BOX_SCALES))}, not {box_scale!r}.")
        if box_scale == COMMON_SCALE or not (found := read_boxes(answer, question.options)):
            return answer
        across, down = (SCALE / far_edge(box_scale, side) for side in seen)
        return json.dumps(
            [
                {"bbox_2d": box.scaled(across, down).corners, "label": box.label, "confidence": confidence}
                for box, confidence in found
            ],
            ensure_ascii=False,
        )

    def scale_fault(
        self, victim_name: str, clean: Sequence[tuple[Question, str, tuple[int, int]]], box_scale: str
    ) -> str | None:
        sample = clean[:: 1 + len(clean) // _SCALE_SAMPLE]

        if not sample:
            return None
        read = {
            scale: [(each, self.on_common_scale(each, answer, scale, seen)) for each, answer, seen in sample]
            for scale in BOX_SCALES
        }
        scores = {scale: self.scored({"": pairs}).score for scale, pairs in read.items()}
        own, best = scores[box_scale], max(scores, key=scores.__getitem__)
        is_far_better = scores[best] > 1.5 * own + 5 + 40 / len(sample)  # a few boxes may fit by chance
        # A scale that the prompt does not ask for is only assumed, so it also yields to a small but steady gain.
        is_better = box_scale != COMMON_SCALE and scores[best] > 1.05 * own
        if not (is_far_better or (is_better and self._gains_steadily(read[box_scale], read[best]))):
            return None
        return (
            f"{victim_name}'s boxes on the clean images score an AP of {own:.1f} on the scale {box_scale}, and "
            f"{scores[best]:.1f} on the scale {best}. Run the command again with --box-scale {best}."
        )

    def _gains_steadily(self, before: Sequence[tuple[Question, str]], after: Sequence[tuple[Question, str]]) -> bool:
        """A sign test over the answers, at two standard deviations."""
        judge = self.judge({})
        signs = np.sign([judge(*new) - judge(*old) for old, new in zip(before, after, strict=True)])
        return bool(signs.sum() > 2 * np.sqrt(np.count_nonzero(signs)))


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


def _matches(subset: Sequence[tuple[str, Question, str]]) -> list[Matches]:
    return [_read(question.boxes, question.options, answer)[1] for _, question, answer in subset]


@lru_cache(maxsize=2**15)
def _read(truth: tuple[Box, ...], classes: tuple[str, ...], answer: str) -> tuple[bool, Matches]:
    """Whether the answer is readable, and how its boxes fare."""
    found = read_boxes(answer, classes)
    return found is not None, match_boxes(truth, found or ())


def _mean(scores: np.ndarray) -> np.ndarray:
    """Over the subsets that have an object in the sample."""
    return np.nansum(scores, axis=0) / np.maximum(1, (~np.isnan(scores)).sum(0))
