"""Build an encoder's prototypes from a folder of guidance images."""

import argparse
from pathlib import Path

from ..files import printable
from . import loading, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="such as prototypes.safetensors")
    parser.add_argument("--overwrite", action="store_true", help="replace the prototypes that --out holds")
    parser.add_argument("--k", type=options.count, default=20, help="prototypes (default: 20)")
    parser.add_argument("--pca-dim", type=options.count, default=1024, help="principal components (default: 1024)")
    parser.add_argument("--max-images", type=options.count, default=3000, help="a seeded sample (default: 3000)")


def check(arguments: argparse.Namespace) -> None:
    options.check_folder(arguments.images)
    loading.check_loading_flags(arguments)


def run(arguments: argparse.Namespace) -> int:
    from ..images import find_images
    from ..prototypes.clustering import check_settings
    from ..prototypes.sampling import sample
    from ..runs import shards
    from ..runs.lock import locked_file
    from ..runs.prototype_run import Recipe, build_from_files, check_recipe, check_same, existing_prototypes

    images, out = arguments.images, arguments.out
    counts = arguments.k, arguments.pca_dim, arguments.max_images, arguments.seed
    recipe = Recipe(*counts, arguments.precision, dict(arguments.processor))
    figure = out.with_name(f"{out.name}.clusters.png")
    names = sample(find_images(images, exclude=[figure]), recipe.max_images, recipe.seed)
    check_settings(len(names), recipe.k, recipe.pca_dim, recipe.seed)
    with locked_file(out):
        prototypes = existing_prototypes(out)
        kept = None if arguments.overwrite else prototypes
        if kept is not None:
            check_recipe(out, kept, recipe)
        model = loading.load_models(arguments)[arguments.model]
        encoder = options.make_encoder(arguments, model, may_answer=False)
        if kept is not None:
            failed = shards.on_leader(lambda: check_same(out, kept, encoder, images, names))
        else:
            prototypes, failed = build_from_files(encoder, images, names, recipe, arguments.batch_size)
            if prototypes is not None:
                prototypes.save(out)
        if arguments.figures and prototypes is not None and shards.is_leader():
            from .. import plots

            plots.save_png_and_pdf(plots.clusters(prototypes, images), figure)
    made = f"{recipe.k} prototypes from {len(names) - len(failed)} images"
    summary = f"Wrote {made} to {printable(out)}" if kept is None else f"{printable(out)} already holds these {made}"
    return options.finish(summary, failed)
