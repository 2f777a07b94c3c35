"""An attacked image's figures, drawn from the stored files so that they can be added to a finished run."""

import torch

from ..encoders import Encoder
from ..images import open_image, read_image, to_tensor
from .dataset import AdversarialDataset


def draw(dataset: AdversarialDataset, name: str, encoder: Encoder) -> None:
    from .. import plots

    record = dataset.record(name)
    assert record is not None
    trace = record["trace"]
    clean, adversarial = read_image(dataset.clean(name)), read_image(dataset.adversarial(name))
    figures = {"images": plots.perturbation(clean, adversarial)}
    if trace["weights"]:
        seen = to_tensor(encoder.frame(open_image(dataset.clean(name))))  # the grid covers the crop only
        figures["weights"] = plots.token_weights(seen, torch.tensor(trace["weights"]))
    if trace["objective"]:
        figures["objective"] = plots.objective(trace["objective"], trace["steps"])
    for view, figure in figures.items():
        plots.save_png_and_pdf(figure, dataset.figure(name, view))
