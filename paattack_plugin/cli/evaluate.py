"""Measure how far each task's score falls under each attack."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from ..goals import Goal
from ..options import ATTACK_NAMES, METHODS, expand
from . import loading, options, report, served_flags
from .served_flags import SERVED
from .task_flags import TASK_FLAGS, add_task_arguments, check_task_flags, read_tasks

if TYPE_CHECKING:
    from ..encoders import Encoder
    from ..evaluation import Victim
    from ..prototypes import Prototypes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, images_optional=True)
    add = parser.add_argument
    add("--eps", type=options.budget, action="append", help="a budget; repeatable (default: 2/255)")
    add(
        "--attack",
        choices=("standard", *ATTACK_NAMES),
        action="append",
        metavar="NAME",
        help="%(choices)s; repeatable (default: pa)",
    )
    add("--apgd-task", choices=TASK_FLAGS, help="whose questions apgd attacks (default: the table's first task)")
    add(
        "--victim",
        type=_victim_name,
        action="append",
        metavar="MODEL",
        help="as --model, or openai:NAME for a served one; repeatable (default: --model)",
    )
    add("--limit", type=options.count, metavar="N", help="a seeded sample of N images a task")
    add("--answer-batch-size", type=options.count, help="prompts decoded together (default: to suit the device)")
    report.add_gate(parser)
    served_flags.add_arguments(parser)
    add_task_arguments(parser)
    options.add_attack_arguments(parser)


def check(arguments: argparse.Namespace) -> None:
    check_task_flags(arguments)
    attacks, victims = _attacks(arguments), _victims(arguments)
    loading.check_loading_flags(arguments, victims)
    options.check_attack_flags(arguments, attacks)
    if arguments.model not in victims and (white_box := [name for name in attacks if METHODS[name].goal.is_white_box]):
        raise ValueError(
            f"{white_box[0]} attacks the whole model, so it must answer too; add --victim {arguments.model}."
        )
    if arguments.apgd_task and not any(METHODS[name].goal is Goal.QUESTIONS for name in attacks):
        raise ValueError("--apgd-task has no effect without --attack apgd.")
    if arguments.apgd_task and getattr(arguments, arguments.apgd_task) is None:
        raise ValueError(f"--apgd-task {arguments.apgd_task} needs that task; give --{arguments.apgd_task} too.")
    served_flags.check(arguments, [name for name in victims if name.startswith(SERVED)])
    needs_text = any(getattr(arguments, name) for name in TASK_FLAGS if name != "classes")
    if needs_text and (mute := [name for name in victims if not name.startswith(("hf:", SERVED))]):
        raise ValueError(
            f"{mute[0]} writes no text, so it takes only --classes; name a vision-language model with --victim hf:ID."
        )


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation import evaluate
    from ..evaluation.candidates import Candidates
    from ..evaluation.store import Store
    from ..optional import require
    from ..runs import shards
    from ..runs.lock import locked

    require("jinja2", "vlm")
    with locked(arguments.out):  # before the models take the memory that a first command needs
        tasks = read_tasks(arguments)
        candidates = Candidates(arguments.images, tasks, Store(arguments.out), arguments.limit, arguments.seed)
        shards.on_leader(lambda: candidates.check_sizes(arguments.keep_size, arguments.max_side))
        prototypes = options.read_prototypes(arguments, _attacks(arguments))
        encoder, victims = _load(arguments, prototypes)
        results = evaluate(
            arguments.images,
            encoder,
            tasks,
            out=arguments.out,
            attacks=_attacks(arguments),
            eps=arguments.eps or 2 / 255,
            prototypes=prototypes,
            victims=victims,
            defence=arguments.defence,
            keep_size=arguments.keep_size,
            max_side=arguments.max_side,
            apgd_task=arguments.apgd_task,
            limit=arguments.limit,
            answer_batch_size=arguments.answer_batch_size,
            box_scale=arguments.box_scale,
            figures=arguments.figures,
            model_name=options.attacked_model_name(arguments),
            **options.attack_options(arguments),
        )
    return report.finish(results, arguments, results["left_out"]["unreadable"])


def _load(arguments: argparse.Namespace, prototypes: Prototypes | None) -> tuple[Encoder, dict[str, Victim]]:
    from ..evaluation.victims import make_victim

    names = _victims(arguments)
    served = {name: served_flags.make_victim(arguments, name) for name in names if name.startswith(SERVED)}
    models = loading.load_models(arguments, [name for name in names if name not in served])
    encoder = options.make_encoder(arguments, models[arguments.model], prototypes, may_answer=arguments.model in names)
    processors = {arguments.model: encoder.processor}  # with the --processor settings
    return encoder, {name: served.get(name) or make_victim(models[name], processors.get(name)) for name in names}


def _victim_name(text: str) -> str:
    return text if text.startswith(SERVED) and text != SERVED else options.model_name(text)


def _attacks(arguments: argparse.Namespace) -> list[str]:
    return expand(arguments.attack or ["pa"])


def _victims(arguments: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(arguments.victim or [arguments.model]))
