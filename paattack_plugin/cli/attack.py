"""Turn a folder of images into an adversarial data set."""

import argparse

from ..attacks import ATTACK_NAMES, make_attack
from ..runs.attack_run import attack_files
from ..runs.dataset import OUTPUTS
from ..runs.folder import source_names
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("--eps", type=options.budget, default=4 / 255, help="the budget (default: 4/255)")
    parser.add_argument(
        "--attack", choices=ATTACK_NAMES, default="pa", metavar="NAME", help="%(choices)s (default: pa)"
    )
    parser.add_argument("--keep-size", action="store_true", help="attack each image at its own size")
    options.add_attack_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    names = source_names(arguments.images, arguments.out, OUTPUTS)
    prototypes = options.read_prototypes(arguments, [arguments.attack])
    model = options.load_models(arguments, [arguments.model])[arguments.model]
    encoder = options.make_encoder(arguments, model, prototypes)
    attack = make_attack(arguments.attack, encoder, prototypes, eps=arguments.eps, **options.attack_options(arguments))
    failed = attack_files(
        attack,
        arguments.images,
        names,
        arguments.out,
        keep_size=arguments.keep_size,
        figures=arguments.figures,
        model_name=arguments.model,
    )
    return options.finish(f"{len(names) - len(failed)} of {len(names)} images are attacked in {arguments.out}", failed)
