import numpy as np
import pytest

from paattack_plugin.evaluation.tasks import Scored
from paattack_plugin.metrics.srr import Bootstrap, percentile_interval, score_reduction_rate

IMAGES = list(map(str, range(400)))


def mean_of(values, images=IMAGES):
    return Scored(images[: len(values)], np.mean(values), {}, lambda counts: counts @ np.array(values) / counts.sum(1))


def rates(*tasks):
    return Bootstrap(IMAGES, 0).rates([(mean_of(clean), mean_of(adversarial)) for clean, adversarial in tasks])


def test_bootstrap_is_paired_and_has_the_textbook_width():
    clean = np.random.default_rng(0).uniform(1, 100, 400)
    assert percentile_interval(rates((clean, clean / 4))) == pytest.approx((0.75, 0.75))
    assert percentile_interval(rates((clean, clean / 4), (clean, clean))) == pytest.approx((0.375, 0.375))
    coin = percentile_interval(rates(([1] * 400, [0, 1] * 200)))
    assert coin == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.006)


def test_a_paired_difference_shows_what_overlapping_intervals_hide():
    weaker = np.array([0, 1] * 200)
    stronger = np.where(np.arange(400) < 32, 0, weaker)  # 4 points more, and never less
    first, second = rates(([1] * 400, stronger)), rates(([1] * 400, weaker))
    assert percentile_interval(first)[0] < percentile_interval(second)[1]
    error = (0.04 * 0.96 / 400) ** 0.5
    assert percentile_interval(first - second) == pytest.approx((0.04 - 1.96 * error, 0.04 + 1.96 * error), abs=0.004)


def test_images_are_paired_by_name_and_not_by_place():
    clean = np.random.default_rng(0).uniform(1, 100, 400)
    pair = mean_of(clean), mean_of(clean[::-1] / 2, IMAGES[::-1])
    assert percentile_interval(Bootstrap(IMAGES, 0).rates([pair])) == pytest.approx((0.5, 0.5))


def test_undefined_rates():
    assert score_reduction_rate(80, 20) == 0.75
    assert score_reduction_rate(0, 5) is None
    assert percentile_interval(rates(([1], [0]))) is None
    assert percentile_interval(rates(([1, 0, 0], [0, 0, 0]))) is None
