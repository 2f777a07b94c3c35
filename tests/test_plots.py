import numpy as np
import torch

from paattack_plugin import PAAttack, plots
from tests import tiny


def test_perturbation_is_stretched_over_the_whole_range(x):
    adversarial = x[0] + torch.where(torch.rand(3, 32, 32) < 0.5, -2, 2) / 255
    panel = plots.perturbation(x[0], adversarial).axes[2]
    np.testing.assert_allclose(panel.images[0].get_array(), (adversarial > x[0]).permute(1, 2, 0), atol=1e-4)


def test_weights_lie_over_the_image_for_any_grid():
    weights = torch.zeros(2, 15)
    weights[:, 9] = 1
    heat = plots.token_weights(tiny.images(1, (24, 40))[0], weights, (3, 5)).axes[2].images[1]
    assert np.argwhere(heat.get_array()).tolist() == [[1, 4]]
    assert list(heat.get_extent()) == [-0.5, 39.5, 23.5, -0.5]


def test_the_stages_share_one_colour_scale(x):
    weights = torch.stack([torch.full((16,), 1 / 16), torch.eye(16)[3]])
    first, second = (panel.images[1] for panel in plots.token_weights(x[0], weights, (4, 4)).axes[1:3])
    assert first.get_clim() == second.get_clim() == (0, 16)


def test_objective_marks_the_stage_boundaries(vit, prototypes, x):
    result = PAAttack(vit, prototypes, steps=(2, 3, 1)).run(x)
    lines = plots.objective(result.objective, result.steps).axes[0].lines
    np.testing.assert_allclose(lines[1].get_ydata(), result.objective[1])
    assert [line.get_xdata()[0] for line in lines[2:]] == [2, 5]


def test_captions_stay_text(x, tmp_path):
    plots.save(plots.side_by_side(x, ["$\\bad{$", "b"], ["costs $\\5 or ^$", "d"]), tmp_path / "figure.png")
    assert tiny.levels(tmp_path / "figure.png").std() > 0
