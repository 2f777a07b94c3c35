"""COCO's average precision (AP) on the 0 to 100 scale, for any weighting of the images at once.

An image's matches do not depend on the other images. So they are found once, and a resample, or a choice among
several attacks' answers, is only a weight for each image. Tests hold the result to pycocotools'.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .boxes import Box, Found

_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()  # of IoU
_BITS = np.arange(len(_THRESHOLDS))[:, None]
_RECALLS = np.linspace(0, 1, 101)
_MOST_BOXES = 100  # of one class in one image
_CELLS = 2**15  # of an array in the making, so that it stays in the processor's cache
_ROUNDS, _TRIALS = 24, 12  # of the search for the lowest mixture, whatever the number of images


class Match(NamedTuple):
    """How one box fared. Each threshold has a bit."""

    label: str
    confidence: float
    hits: int
    on_crowd: int  # where it is neither right nor wrong


class Matches(NamedTuple):
    """Of one image."""

    objects: tuple[str, ...]  # the class of each true box
    found: tuple[Match, ...]


def match_boxes(truth: Sequence[Box], found: Sequence[Found]) -> Matches:
    """The most confident box goes first, and takes the free object of its class that it overlaps most."""
    taken, counts, matches = [0] * len(truth), defaultdict[str, int](int), []
    for box, confidence in sorted(found, key=lambda each: -each.confidence):
        counts[box.label] += 1
        if counts[box.label] > _MOST_BOXES:
            continue
        hits = on_crowd = 0
        overlaps = [(_overlap(box, true), place) for place, true in enumerate(truth) if true.label == box.label]
        for overlap, place in sorted(overlaps, reverse=True):
            passed = (1 << bisect(_THRESHOLDS, overlap)) - 1
            if truth[place].is_crowd:
                on_crowd |= passed
            else:
                won = passed & ~hits & ~taken[place]
                hits, taken[place] = hits | won, taken[place] | won
        matches.append(Match(box.label, confidence, hits, on_crowd & ~hits))
    return Matches(tuple(true.label for true in truth if not true.is_crowd), tuple(matches))


def _overlap(box: Box, true: Box) -> float:
    width = min(box.right, true.right) - max(box.left, true.left)
    height = min(box.bottom, true.bottom) - max(box.top, true.top)
    if width <= 0 or height <= 0:
        return 0.0
    own, its = ((each.right - each.left) * (each.bottom - each.top) for each in (box, true))
    return width * height / (own if true.is_crowd else own + its - width * height)


class Ranking:
    """The boxes of some images by class and confidence. Equal ones go by the images' order, as in COCO."""

    def __init__(self, matches: Sequence[Matches]) -> None:
        objects, found = defaultdict(list), defaultdict(list)
        for image, each in enumerate(matches):
            for label in each.objects:
                objects[label].append(image)
            for match in each.found:
                found[match.label].append((-match.confidence, image, match.hits, match.on_crowd))
        self._images = len(matches)
        self._curves = [_Curve(images, found[label]) for label, images in objects.items()]

    def precision(self, weights: np.ndarray | None = None) -> np.ndarray:
        """For each row of weights, the AP with each image's boxes counted so many times. NaN with no true box."""
        by_image = np.ones((self._images, 1), np.int32) if weights is None else weights.T.astype(np.int32, order="C")
        total, present = np.zeros((2, by_image.shape[1]))
        for curve in self._curves:
            wanted = by_image[curve.objects].sum(0)
            present += wanted > 0
            total += curve.precision(by_image, np.maximum(wanted, 1))
        return np.where(present > 0, 100 * total / np.maximum(present, 1), np.nan)

    def worth(self, weights: np.ndarray) -> np.ndarray:
        """To first order, and up to a factor, what each image's boxes add to the AP under these weights."""
        return sum(
            (np.bincount(curve.images, curve.worth(weights), self._images) for curve in self._curves),
            np.zeros(self._images),
        )


class _Curve:
    """One class's precision and recall. Precision peaks at the end of a run of hits, so only those are drawn."""

    def __init__(self, objects: list[int], found: list[tuple[float, int, int, int]]) -> None:
        ranked = np.array(sorted(found, key=lambda each: each[0])).reshape(-1, 4)
        self.objects, (self.images, hits, on_crowd) = np.array(objects), ranked[:, 1:].astype(int).T
        self._hits, self._on_crowd = (hits >> _BITS) & 1, (on_crowd >> _BITS) & 1  # (thresholds, boxes)
        edges = np.diff(self._hits, prepend=0, append=0)
        self._starts, self._ends = np.full((2, (edges > 0).sum(1).max(), len(_BITS)), len(hits))  # (runs, thresholds)
        for runs, is_edge in ((self._starts, edges > 0), (self._ends, edges < 0)):
            runs[is_edge.cumsum(1)[is_edge] - 1, is_edge.nonzero()[0]] = is_edge.nonzero()[1]
        self._crowded = np.flatnonzero(on_crowd)

    def precision(self, by_image: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        total = np.zeros(len(wanted))
        if not self._ends.size:
            return total
        own = by_image[self.images]
        before = _sums_before(own)
        uncounted = _sums_before(self._on_crowd.T[self._crowded, :, None] * own[self._crowded, None])
        crowded_before = np.searchsorted(self._crowded, self._ends)
        found = _running(np.add, before[self._ends] - before[self._starts])  # (runs, thresholds, weightings)
        best, step = np.zeros(found.shape[1:]), max(1, _CELLS // found[0].size)
        for stop in range(len(found), 0, -step):
            runs = slice(max(0, stop - step), stop)
            counted = before[self._ends[runs]]
            if self._crowded.size:
                counted -= uncounted[crowded_before[runs], _BITS.T]
            precision = found[runs] / np.maximum(counted, 1)
            # The best precision from here on holds for every recall level that is reached here.
            rises = np.diff(_running(np.maximum, np.concatenate([best[None], precision[::-1]])), axis=0)[::-1]
            best = np.maximum(best, precision.max(0))
            total += (rises * _levels(found[runs] / wanted)).sum((0, 1))
        return total / (len(_THRESHOLDS) * len(_RECALLS))

    def worth(self, weights: np.ndarray) -> np.ndarray:
        """For each box: a hit adds its own precision and raises that of later hits, and a miss lowers theirs."""
        own, is_counted = weights[self.images], 1 - self._on_crowd
        found, counted = (own * self._hits).cumsum(1), np.maximum((own * is_counted).cumsum(1), 1)
        shares = own * self._hits / counted
        raised, lowered = (each[:, ::-1].cumsum(1)[:, ::-1] - each for each in (shares, shares * found / counted))
        precision = (found + 1 - own) / (counted + 1 - own)
        return (self._hits * (precision + raised) - is_counted * lowered).sum(0) / len(self.objects)


def _levels(recall: np.ndarray) -> np.ndarray:
    """How many of the 101 recall levels are reached."""
    nearest = (100 * recall + 0.5).astype(np.intp)
    return nearest + (_RECALLS.take(nearest) <= recall)


def _running(operation: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """Accumulates in place. On wide rows a loop is several times faster than NumPy's own."""
    if rows[0].size < 200:
        return operation.accumulate(rows, out=rows)
    for earlier, row in pairwise(rows):
        operation(earlier, row, out=row)
    return rows


def _sums_before(rows: np.ndarray) -> np.ndarray:
    return _running(np.add, np.concatenate([np.zeros((1, *rows.shape[1:]), np.int32), rows], dtype=np.int32))


def lowest_mixture(alternatives: Sequence[Sequence[Matches]]) -> np.ndarray:
    """For each image, which alternative to take. The AP is at most that of each alternative as a whole.

    Each round tries the changes that promise most, alone and together, and keeps the trial with the lowest exact AP.
    """
    count, images = len(alternatives), np.arange(len(alternatives[0]))
    ranking = Ranking([each for matches in zip(*alternatives, strict=True) for each in matches])

    def weights(trials: np.ndarray) -> np.ndarray:
        return np.eye(count, dtype=np.int8)[trials].reshape(len(trials), -1)

    trials, lowest = np.repeat(np.arange(count)[:, None], len(images), 1), np.inf
    chosen = trials[0]
    for _ in range(_ROUNDS):
        scores = np.nan_to_num(ranking.precision(weights(trials)))
        if scores.min() >= lowest - 1e-9:
            break
        chosen, lowest = trials[scores.argmin()], scores.min()
        worth = ranking.worth(weights(chosen[None])[0]).reshape(-1, count)
        changes = worth - worth[images, chosen, None]
        changes[np.abs(changes) < 1e-12] = np.inf
        order = changes.min(1).argsort(kind="stable")
        sizes = np.unique(np.geomspace(1, max(1, (changes.min(1) < 0).sum()), _TRIALS).round().astype(int))
        singles = np.argsort(changes, axis=None, kind="stable")[:_TRIALS]
        trials = np.repeat(chosen[None], len(sizes) + len(singles), 0)
        for trial, size in zip(trials, sizes, strict=False):
            trial[order[:size]] = changes.argmin(1)[order[:size]]
        trials[np.arange(len(sizes), len(trials)), singles // count] = singles % count
    return chosen
