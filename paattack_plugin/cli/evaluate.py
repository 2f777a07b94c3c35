"""Measure how far each task's score falls under each attack."""

import argparse
from pathlib import Path

from ..attacks import ATTACK_NAMES
from ..evaluation import TransformersVictim, evaluate
from ..evaluation.run import OUTPUTS
from ..evaluation.table import format_tables
from ..evaluation.tasks import TASKS
from ..optional import require
from ..runs.folder import source_names
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    add = parser.add_argument
    add("--eps", type=options.budget, action="append", help="a budget; repeatable (default: 2/255)")
    add(
        "--attack",
        choices=ATTACK_NAMES,
        action="append",
        metavar="NAME",
        help="%(choices)s; repeatable (default: pa)",
    )
    add(
        "--victim",
        type=options.model_name,
        action="append",
        metavar="MODEL",
        help="repeatable (default: --model)",
    )
    add("--limit", type=options.count, metavar="N", help="a seeded sample of N images a task")
    add("--answer-batch-size", type=options.count, default=8, help="prompts decoded together (default: 8)")
    tasks = parser.add_argument_group("tasks (at least one)")
    for task in TASKS:
        tasks.add_argument(f"--{task.name}", nargs="+", action="extend", type=Path, metavar="FILE", help=task.layout)
    options.add_attack_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    tasks = [task(*files) for task in TASKS if (files := getattr(arguments, task.name))]
    if not tasks:
        raise ValueError(f"Give at least one of {', '.join(f'--{task.name}' for task in TASKS)}.")
    names = source_names(arguments.images, arguments.out, OUTPUTS)
    for task in tasks:
        task.match(names)
    attacks = arguments.attack or ["pa"]
    prototypes = options.read_prototypes(arguments, attacks)
    victims = arguments.victim or [arguments.model]
    for victim in victims:
        if not victim.startswith("hf:"):
            raise ValueError(f"{victim} writes no text; name a vision-language model with --victim hf:ID.")
    require("jinja2", "vlm")
    models = options.load_models(arguments, [arguments.model, *victims])
    results = evaluate(
        arguments.images,
        options.make_encoder(arguments, models[arguments.model], prototypes),
        tasks,
        out=arguments.out,
        attacks=attacks,
        eps=arguments.eps or 2 / 255,
        prototypes=prototypes,
        victims={name: TransformersVictim(models[name]) for name in victims},
        limit=arguments.limit,
        answer_batch_size=arguments.answer_batch_size,
        figures=arguments.figures,
        model_name=arguments.model,
        **options.attack_options(arguments),
    )
    summary = f"{format_tables(results)}\n\nReport: {arguments.out / 'report.html'}"
    return options.finish(summary, results["left_out"]["unreadable"])
