"""An attacked image's figures, drawn from the stored files so that they can be added to a finished run."""

import torch

from ..encoders import Encoder
from ..images import open_image, read_image, to_tensor
from .dataset import FIGURE_VIEWS, AdversarialDataset


def draw(dataset: AdversarialDataset, name: str, encoder: Encoder) -> None:
    from .. import plots

    record = dataset.record(name)
    assert record is not None
    trace = record["trace"]
    views = [view for view in FIGURE_VIEWS if view == "images" or trace[view]]
    if all(dataset.figure(name, view).with_suffix(end).exists() for view in views for end in (".png", ".pdf")):
        return
    clean, adversarial = read_image(dataset.clean(name)), read_image(dataset.adversarial(name))
    figures = {"images": plots.perturbation(clean, adversarial)}
    if trace["weights"]:
        seen = to_tensor(encoder.frame(open_image(dataset.clean(name))))  # the grid covers the whole-image view
        figures["weights"] = plots.token_weights(seen, torch.tensor(trace["weights"]))
    if trace["objective"]:
        figures["objective"] = plots.objective(trace["objective"], trace["steps"])
    for view, figure in figures.items():
        plots.save_png_and_pdf(figure, dataset.figure(name, view))
