"""The paper's views of a run. Each function takes results, runs no model, and returns a Figure."""

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import ImageOps
from torch import Tensor

from .figure_files import save, save_png_and_pdf
from .files import StrPath
from .images import open_image
from .prototypes import Prototypes

__all__ = ["clusters", "objective", "perturbation", "save", "save_png_and_pdf", "side_by_side", "token_weights"]

_PANEL_INCHES = 3.4


def side_by_side(images: Sequence[Tensor], titles: Sequence[str], captions: Sequence[str] = ()) -> Figure:
    """(3, H, W) images in [0, 1], each under its title and over its caption."""
    figure, panels = _panels(len(images), images[0], extra_height=1.1 if captions else 0.45)
    for panel, image, title, caption in itertools.zip_longest(panels, images, titles, captions):
        _show(panel, image, title)
        if caption:
            panel.set_xlabel(textwrap.fill(caption, 38), parse_math=False)
    return figure


def perturbation(clean: Tensor, adversarial: Tensor) -> Figure:
    """The clean image, the attacked one, and their difference stretched over the whole range."""
    change = adversarial.detach().cpu().float() - clean.detach().cpu().float()
    linf = float(change.abs().max())
    gain = 0.5 / linf if linf else 1
    titles = ("Clean", f"Attacked, L-inf {linf * 255:.3g}/255", f"Perturbation x {gain:.0f}")
    return side_by_side((clean, adversarial, 0.5 + gain * change), titles)


def token_weights(image: Tensor, weights: Tensor, grid: tuple[int, int] | None = None) -> Figure:
    """Fig. 2d. `weights` is (stages, rows, columns), or (stages, N) in row order with its `grid`."""
    weights = weights if grid is None else weights.unflatten(-1, grid)
    weights = weights.detach().cpu().float()
    relative = (weights / weights.mean((1, 2), keepdim=True)).numpy()
    height, width = image.shape[1:]
    figure, panels = _panels(1 + len(weights), image, extra_height=0.45)
    _show(panels[0], image, "Image")
    # One scale for all stages; the square root keeps a peaked stage from washing the others out.
    scale = PowerNorm(0.5, vmin=relative.min(), vmax=relative.max())
    for stage, (panel, values) in enumerate(zip(panels[1:], relative, strict=True), 1):
        _show(panel, image.float().mean(0).expand(3, -1, -1), f"Stage {stage} token weights")
        extent = (-0.5, width - 0.5, height - 0.5, -0.5)
        heat = panel.imshow(values, cmap="inferno", norm=scale, alpha=0.7, extent=extent, interpolation="nearest")
    figure.colorbar(heat, ax=panels[1:], shrink=0.75, label="x uniform")
    return figure


def objective(values: Tensor | Sequence[float], steps: Sequence[int]) -> Figure:
    """The objective by step, (steps,) or (images, steps), with the stage boundaries."""
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.atleast_2d(np.asarray(values)).T)
    for stage, start in enumerate(itertools.accumulate([0, *steps[:-1]]), 1):
        if stage > 1:
            axes.axvline(start, color="grey", linestyle="--", linewidth=1)
        axes.text(start, 1.02, f" Stage {stage}", transform=axes.get_xaxis_transform(), color="dimgrey")
    axes.set(xlabel="Steps taken", ylabel="Objective (higher is stronger)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def clusters(prototypes: Prototypes, folder: StrPath, nearest: int = 5) -> Figure:
    """Each cluster's size, beside the guidance images in `folder` that lie nearest its centre."""
    if not prototypes.guidance:
        raise ValueError("These prototypes do not record their guidance images; build them from a folder.")
    count = len(prototypes.tokens)
    figure = Figure(figsize=(3.5 + 0.8 * nearest, 1 + 0.8 * count), layout="constrained")
    sizes, gallery = figure.subplots(1, 2, sharey=True, width_ratios=[3, 0.8 * nearest])
    ranked = sorted(prototypes.guidance, key=lambda image: image.distance)
    for cluster in range(count):
        members = [image for image in ranked if image.cluster == cluster]
        sizes.bar_label(sizes.barh(cluster, len(members), height=0.5, color="C0"), padding=3)
        for column, member in enumerate(members[:nearest]):
            thumbnail = ImageOps.fit(open_image(Path(folder) / member.name), (96, 96))
            extent = (column + 0.03, column + 0.97, cluster + 0.47, cluster - 0.47)
            gallery.imshow(thumbnail, extent=extent, aspect="auto")
    sizes.set(title="Guidance images", ylabel="Prototype", yticks=range(count), ylim=(count - 0.5, -0.5))
    sizes.set_xlim(0, sizes.get_xlim()[1] * 1.15)
    sizes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    gallery.set(title="Nearest to the centre", xlim=(0, nearest))
    gallery.set_axis_off()
    return figure


def _panels(count: int, image: Tensor, extra_height: float) -> tuple[Figure, list[Axes]]:
    aspect = min(max(image.shape[1] / image.shape[2], 0.4), 2)
    figure = Figure(figsize=(_PANEL_INCHES * count, _PANEL_INCHES * aspect + extra_height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _show(panel: Axes, image: Tensor, title: str) -> None:
    panel.imshow(image.detach().cpu().float().clamp(0, 1).permute(1, 2, 0).numpy())
    panel.set_title(title, parse_math=False)
    panel.set(xticks=[], yticks=[])
