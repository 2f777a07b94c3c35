"""Turn a folder of images into an adversarial data set."""

import argparse

from ..files import printable
from ..options import ATTACK_NAMES, METHODS, expand
from . import loading, options


def _reason_for_evaluate(attack: str) -> str | None:
    if len(expand([attack])) > 1:
        return "is several attacks"
    goal = METHODS[attack].goal
    return f"needs {goal.value}" if goal.needs_labels else None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("--eps", type=options.budget, default=4 / 255, help="the budget (default: 4/255)")
    parser.add_argument(
        "--attack",
        choices=(*ATTACK_NAMES, "standard"),
        default="pa",
        metavar="NAME",
        help=f"{', '.join(name for name in ATTACK_NAMES if not _reason_for_evaluate(name))} (default: pa)",
    )
    options.add_attack_arguments(parser)


def check(arguments: argparse.Namespace) -> None:
    if reason := _reason_for_evaluate(arguments.attack):
        raise ValueError(f"--attack {arguments.attack} {reason}; run it with `paattack evaluate`.")
    options.check_folder(arguments.images)
    loading.check_loading_flags(arguments)
    options.check_attack_flags(arguments, [arguments.attack])


def run(arguments: argparse.Namespace) -> int:
    from ..attacks import make_attack
    from ..runs import shards
    from ..runs.attack_run import attack_files
    from ..runs.dataset import OUTPUTS
    from ..runs.folder import source_names
    from ..runs.lock import locked
    from ..runs.sources import clean_sizes

    images, out = arguments.images, arguments.out
    with locked(out):  # before the model takes the memory that a first command needs
        sources = {name: images / name for name in source_names(images, out, OUTPUTS)}
        shards.on_leader(lambda: clean_sizes(sources, arguments.keep_size, arguments.max_side))
        prototypes = options.read_prototypes(arguments, [arguments.attack])
        model = loading.load_models(arguments)[arguments.model]
        encoder = options.make_encoder(arguments, model, prototypes, may_answer=False, defence=arguments.defence)
        failed = attack_files(
            make_attack(arguments.attack, encoder, prototypes, eps=arguments.eps, **options.attack_options(arguments)),
            sources,
            out,
            keep_size=arguments.keep_size,
            max_side=arguments.max_side,
            source_folder=images,
            figures=arguments.figures,
            model_name=options.attacked_model_name(arguments),
        )
    done, budget = len(sources) - len(failed), f"{round(arguments.eps * 255)}/255"
    return options.finish(f"{done} of {len(sources)} images are attacked at {budget} in {printable(out)}", failed)
