"""Each sign fires on a victim that has its fault, and none on a sound one."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from paattack_plugin.evaluation import signs
from paattack_plugin.evaluation.auto import SURVIVED, WhiteBoxAuto
from paattack_plugin.gradients import with_gradient
from tests import tiny
from tests.auto.trials import CLASSES, classifier, levels_moved, real_score, right_trials


class Brightness(nn.Module):
    """It says "dog" once the photo has brightened by `distance` levels, so its true robustness is known."""

    def __init__(self, distance, fault=lambda x: x, curve=lambda gain: gain):
        super().__init__()
        self.vit, self.distance, self.fault, self.curve, self.clean = tiny.vit(depth=1), distance, fault, curve, 0

    def forward(self, x):
        x = self.fault(x)
        gain = 255 * (x.mean((1, 2, 3)) - self.clean)
        dog = (self.curve(gain) - self.distance)[:, None]
        return torch.cat([0 * dog, dog, 0 * self.vit(x[..., :32, :32])[:, :3] - 999], 1)


def outcome_on(model, levels=4, **options):
    victim = classifier(model)
    (trial,) = right_trials(victim, 1)
    trial = replace(trial, question=replace(trial.question, references=CLASSES[:1]))
    trial = replace(trial, image=trial.image.point(lambda level: 64 + level // 2))
    model.clean = victim.pixel_values(trial.image).mean()
    (outcome,) = WhiteBoxAuto(victim, levels / 255, seed=0, precision="fp32", **options).attack_questions([trial])
    assert levels_moved(outcome) <= levels and (real_score(victim, outcome) == 0) == (outcome.stage != SURVIVED)
    return outcome


def test_a_sound_victim_breaks_where_it_should_and_else_survives_cheaply_with_no_sign():
    assert outcome_on(Brightness(3.9)).stage == "short"
    survivor = outcome_on(Brightness(12))
    assert (survivor.stage, survivor.signs) == (SURVIVED, ()) and survivor.gradients < 70


def test_a_sound_transformer_shows_no_sign():
    victim = classifier()
    (outcome,) = WhiteBoxAuto(victim, 1 / 255, seed=0, precision="fp32", steps=30).attack_questions(
        right_trials(victim, 1)
    )
    assert (outcome.stage, outcome.signs) == (SURVIVED, ())


def test_rounding_gives_a_zero_gradient():
    assert signs.ZERO_GRADIENT in outcome_on(Brightness(12, lambda x: (x * 255).round() / 255), steps=2).signs


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_noise_gives_random_outputs(generator):
    noisy = Brightness(12, lambda x: x + 0.01 * torch.randn(x.shape, generator=generator))
    assert signs.RANDOM_OUTPUTS in outcome_on(noisy, steps=2).signs


def test_a_run_that_is_cut_short_is_still_rising():
    def few_pixels(x):  # so that a step moves only these
        return with_gradient(x, x * (torch.rand(x.shape, generator=chooser) < 0.03))

    chooser = torch.Generator().manual_seed(0)
    assert signs.STILL_RISING in outcome_on(Brightness(12, few_pixels), steps=12).signs


def test_a_victim_that_no_image_can_break_fails_the_unbounded_attack():
    assert outcome_on(Brightness(12, curve=torch.tanh), steps=12).signs == (signs.UNBOUNDED_FAILS,)


def test_a_misleading_gradient_loses_to_the_search_whose_image_is_kept():
    outcome = outcome_on(Brightness(1.5, lambda x: with_gradient(x, -x)), steps=2)
    assert outcome.stage == "search" and signs.SEARCH_WINS in outcome.signs
