"""Build an encoder's prototypes from a folder of guidance images."""

import argparse
import tempfile
from pathlib import Path

from ..images import find_images
from ..prototypes import Prototypes
from ..prototypes.clustering import check_settings
from ..prototypes.guidance import sample
from ..runs.prototype_run import build_from_files
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="such as prototypes.safetensors")
    parser.add_argument("--k", type=options.count, default=20, help="prototypes (default: 20)")
    parser.add_argument("--pca-dim", type=options.count, default=1024, help="principal components (default: 1024)")
    parser.add_argument("--max-images", type=options.count, default=3000, help="a seeded sample (default: 3000)")


def run(arguments: argparse.Namespace) -> int:
    out: Path = arguments.out
    figure = out.with_name(f"{out.name}.clusters.png")
    names = sample(find_images(arguments.images, exclude=[figure]), arguments.max_images, arguments.seed)
    check_settings(len(names), arguments.k, arguments.pca_dim, arguments.seed)
    _check_destination(out)
    model = options.load_models(arguments, [arguments.model])[arguments.model]
    settings = {
        name: getattr(arguments, name) for name in ("k", "pca_dim", "max_images", "seed", "precision", "batch_size")
    }
    prototypes, failed = build_from_files(options.make_encoder(arguments, model), arguments.images, names, **settings)
    if prototypes is not None:
        prototypes.save(out)
        if arguments.figures:
            from .. import plots

            plots.save(plots.clusters(prototypes, arguments.images), figure)
    return options.finish(f"Wrote {arguments.k} prototypes from {len(names) - len(failed)} images to {out}", failed)


def _check_destination(out: Path) -> None:
    if out.exists():
        try:
            Prototypes.load(out)
        except (ValueError, OSError):
            raise FileExistsError(f"{out} exists and is not a prototype file; give --out a new file name.") from None
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()  # a folder that cannot be written fails now
