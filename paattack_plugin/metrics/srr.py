"""The score reduction rate (Eq. 13) and its paired bootstrap interval."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
_MOST_UNDEFINED = 0.05


@dataclass(frozen=True)
class PairedScores:
    """One task. Each image has a row of numbers that add up over images, and `score` reads their sum."""

    clean: Mapping[str, Sequence[float]]
    adversarial: Mapping[str, Sequence[float]]
    score: Callable[[np.ndarray], float]


def score_reduction_rate(clean: float, adversarial: float) -> float | None:
    """1 - adversarial / clean, or None where the clean score is 0."""
    return 1 - adversarial / clean if clean else None


def bootstrap_interval(tasks: Sequence[PairedScores], seed: int) -> tuple[float, float] | None:
    """The 95% percentile interval of the tasks' mean SRR. An image is drawn with all its answers.

    None for a single image, or if more than 5% of the resamples have a clean score of 0.
    """
    images = sorted({image for task in tasks for image in task.clean})
    if len(images) < 2:
        return None
    draws = np.random.default_rng(seed).multinomial(len(images), [1 / len(images)] * len(images), RESAMPLES)
    rates = []
    for task in tasks:
        columns = [index for index, image in enumerate(images) if image in task.clean]
        clean, adversarial = (
            draws[:, columns] @ np.array([rows[images[index]] for index in columns], dtype=float)
            for rows in (task.clean, task.adversarial)
        )
        pairs = zip(map(task.score, clean), map(task.score, adversarial), strict=True)
        rates.append([score_reduction_rate(*pair) for pair in pairs])
    means = np.array(rates, dtype=float).mean(0)
    if np.isnan(means).mean() > _MOST_UNDEFINED:
        return None
    low, high = np.nanpercentile(means, [2.5, 97.5])
    return float(low), float(high)
