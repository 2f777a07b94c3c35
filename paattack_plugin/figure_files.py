"""Saving a matplotlib figure. It imports no torch, so that a report can draw its curves without."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .files import StrPath, atomic_file


def save(figure: Figure, path: StrPath) -> None:
    """In the format that the suffix names. A PDF's fonts are TrueType, as publishers refuse Type 3."""
    kind = Path(path).suffix[1:]
    with atomic_file(Path(path)) as file, rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=300 if kind == "pdf" else 110, bbox_inches="tight")


def save_png_and_pdf(figure: Figure, path: StrPath) -> None:
    for suffix in (".png", ".pdf"):
        save(figure, Path(path).with_suffix(suffix))
