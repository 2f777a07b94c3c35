"""The score reduction rate (Eq. 13), and the paired bootstrap behind its intervals."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

RESAMPLES = 2000
FEWEST_RELIABLE_IMAGES = 30  # with fewer, percentile intervals are too narrow
_MOST_UNDEFINED = 0.05
_CHUNKS = 8  # of resamples, to bound memory


class Resamplable(Protocol):
    """A score that can be taken again with each image counted any number of times."""

    @property
    def images(self) -> Sequence[str]: ...

    @property
    def resample(self) -> Callable[[np.ndarray], np.ndarray]: ...


def score_reduction_rate(clean: float, adversarial: float) -> float | None:
    """1 - adversarial / clean, or None where the clean score is 0."""
    return 1 - adversarial / clean if clean else None


class Bootstrap:
    """Resamples of the images, each drawn with all its answers.

    The draws depend on the seed and the images alone, so any two attacks' rates are paired and may be subtracted.
    """

    def __init__(self, images: Sequence[str], seed: int) -> None:
        self._order = images
        self._seed = seed
        self._counts: dict[tuple[str, ...], np.ndarray] = {}
        self._scores: dict[tuple[tuple[str, ...], Callable], np.ndarray] = {}

    def rates(self, tasks: Sequence[tuple[Resamplable, Resamplable]]) -> np.ndarray:
        """The mean SRR of these (clean, adversarial) scores in each resample, or NaN where it is undefined."""
        images = self._in_order({image for clean, _ in tasks for image in clean.images})
        if len(images) < 2:
            return np.full(RESAMPLES, np.nan)
        before, after = (np.array([self._resampled(pair[side], images) for pair in tasks]) for side in (0, 1))
        return (1 - after / np.where(before == 0, np.nan, before)).mean(0)

    def scores(self, scored: Resamplable) -> np.ndarray:
        """The score itself in each resample."""
        images = self._in_order(set(scored.images))
        return self._resampled(scored, images) if len(images) > 1 else np.full(RESAMPLES, np.nan)

    def _in_order(self, images: set[str]) -> tuple[str, ...]:
        return tuple(image for image in self._order if image in images)

    def _resampled(self, scored: Resamplable, images: tuple[str, ...]) -> np.ndarray:
        if images not in self._counts:
            generator, even = np.random.default_rng(self._seed), np.full(len(images), 1 / len(images))
            draws = [generator.multinomial(len(images), even).astype(np.uint8) for _ in range(RESAMPLES)]
            self._counts[images] = np.stack(draws)
        if (images, scored.resample) not in self._scores:
            places = {image: place for place, image in enumerate(images)}
            columns = [places[image] for image in scored.images]
            chunks = (chunk.take(columns, 1).astype(float) for chunk in np.array_split(self._counts[images], _CHUNKS))
            self._scores[images, scored.resample] = np.concatenate(list(map(scored.resample, chunks)))
        return self._scores[images, scored.resample]


def percentile_interval(resampled: np.ndarray) -> tuple[float, float] | None:
    """The middle 95%. None if over 5% of the resamples are undefined, as all are for a single image."""
    if np.isnan(resampled).mean() > _MOST_UNDEFINED:
        return None
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return float(low), float(high)
