"""An attacked image's figures, drawn from the stored files so that they can be added to a finished run."""

from collections.abc import Sequence

import torch

from ..encoders import Encoder
from ..images import open_image, read_image, to_tensor
from . import shards
from .dataset import FIGURE_VIEWS, AdversarialDataset


def draw_all(dataset: AdversarialDataset, names: Sequence[str], encoder: Encoder) -> None:
    for name in shards.my_share(names):
        _draw(dataset, name, encoder)
    shards.gather(None)  # the lock lasts until every process is done


def _draw(dataset: AdversarialDataset, name: str, encoder: Encoder) -> None:
    from .. import plots

    record = dataset.record(name)
    assert record is not None
    trace = record["trace"]
    views = [view for view in FIGURE_VIEWS if view == "images" or trace.get(view)]
    if all(dataset.figure(name, view).with_suffix(end).exists() for view in views for end in (".png", ".pdf")):
        return
    clean, adversarial = read_image(dataset.clean(name)), read_image(dataset.adversarial(name))
    figures = {"images": plots.perturbation(clean, adversarial)}
    if "weights" in views:
        seen = to_tensor(encoder.frame(open_image(dataset.clean(name))))  # the grid covers the whole-image view
        figures["weights"] = plots.token_weights(seen, torch.tensor(trace["weights"]))
    if "objective" in views:
        figures["objective"] = plots.objective(trace["objective"], trace["steps"])
    for view, figure in figures.items():
        plots.save_png_and_pdf(figure, dataset.figure(name, view))
