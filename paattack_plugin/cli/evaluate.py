"""Measure how far each task's score falls under each attack."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..choices import ATTACK_NAMES, expand
from ..files import printable
from . import options

if TYPE_CHECKING:
    from ..encoders import Encoder
    from ..evaluation import Task, Victim
    from ..prototypes import Prototypes

# One for each of evaluation.tasks.TASKS, which takes too long to import for --help.
TASK_FLAGS = {
    "captions": "COCO's captions, Karpathy's JSON, or rows of image and caption",
    "vqa": "VQAv2's two files, TextVQA's file, or rows of image, question and answers",
    "pope": "rows of image, question and a yes or no answer; several files are splits",
    "choices": "rows of image, question, options and answer",
    "classes": "a folder with a folder for each class (default: IMAGES), or rows of image and label",
    "detection": "COCO's boxes, a file for each subset",
}
_SERVED = "openai:"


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
    add("--base-url", metavar="URL", help="the server of the openai: victims; any key is read from OPENAI_API_KEY")
    add("--limit", type=options.count, metavar="N", help="a seeded sample of N images a task")
    add("--answer-batch-size", type=options.count, default=8, help="prompts decoded together (default: 8)")
    add_task_arguments(parser)
    options.add_attack_arguments(parser)


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tasks (at least one)", "Rows are parquet, TSV, CSV, JSON or JSON Lines.")
    for name, layout in TASK_FLAGS.items():
        count = "*" if name == "classes" else "+"
        group.add_argument(f"--{name}", nargs=count, action="extend", type=Path, metavar="FILE", help=layout)


def check(arguments: argparse.Namespace) -> None:
    check_task_flags(arguments)
    attacks, victims = _attacks(arguments), _victims(arguments)
    options.check_attack_flags(arguments, attacks)
    if "apgd" in attacks and arguments.model not in victims:
        raise ValueError(f"apgd attacks the whole model, so it must answer too; add --victim {arguments.model}.")
    if arguments.apgd_task and "apgd" not in attacks:
        raise ValueError("--apgd-task has no effect without --attack apgd.")
    if arguments.apgd_task and getattr(arguments, arguments.apgd_task) is None:
        raise ValueError(f"--apgd-task {arguments.apgd_task} needs that task; give --{arguments.apgd_task} too.")
    served = [name for name in victims if name.startswith(_SERVED)]
    if served and not arguments.base_url:
        raise ValueError(f"{served[0]} needs --base-url, such as http://localhost:8000/v1.")
    if arguments.base_url and not served:
        raise ValueError(f"--base-url has no effect without --victim {_SERVED}NAME.")
    needs_text = any(getattr(arguments, name) for name in TASK_FLAGS if name != "classes")
    if needs_text and (mute := [name for name in victims if not name.startswith(("hf:", _SERVED))]):
        raise ValueError(
            f"{mute[0]} writes no text, so it takes only --classes; name a vision-language model with --victim hf:ID."
        )


def check_task_flags(arguments: argparse.Namespace) -> None:
    if all(getattr(arguments, name) is None for name in TASK_FLAGS):
        raise ValueError(f"Give at least one of {', '.join(f'--{name}' for name in TASK_FLAGS)}.")
    if arguments.images is not None:
        options.check_folder(arguments.images)
    elif arguments.classes == []:
        raise ValueError("--classes needs a folder or a file, since there is no IMAGES.")


def read_tasks(arguments: argparse.Namespace) -> list[Task]:
    from ..evaluation.tasks import TASKS

    given = {task: files for task in TASKS if (files := getattr(arguments, task.name)) is not None}
    return [task(*(files or [arguments.images])) for task, files in given.items()]


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation import evaluate
    from ..evaluation.sample import Candidates
    from ..optional import require
    from ..runs.lock import locked

    require("jinja2", "vlm")
    with locked(arguments.out):  # before the models take the memory that a first command needs
        tasks = read_tasks(arguments)
        Candidates(arguments.images, tasks, arguments.out)  # refuses annotations that fit no image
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
            keep_size=arguments.keep_size,
            max_side=arguments.max_side,
            apgd_task=arguments.apgd_task,
            limit=arguments.limit,
            answer_batch_size=arguments.answer_batch_size,
            figures=arguments.figures,
            model_name=arguments.model,
            **options.attack_options(arguments),
        )
    return options.finish(summary(results, arguments.out), results["left_out"]["unreadable"])


def summary(results: dict[str, Any], out: Path) -> str:
    from ..evaluation.layout import REPORT
    from ..evaluation.table import format_tables

    return f"{format_tables(results)}\n\nReport: {printable(out / REPORT)}"


def _load(arguments: argparse.Namespace, prototypes: Prototypes | None) -> tuple[Encoder, dict[str, Victim]]:
    from ..evaluation.victims import make_victim

    names = _victims(arguments)
    served = {name: make_victim(name, base_url=arguments.base_url) for name in names if name.startswith(_SERVED)}
    models = options.load_models(arguments, [name for name in names if name not in served])
    if arguments.model not in models:
        models |= options.load_models(arguments, [arguments.model], vision_only=True)
    encoder = options.make_encoder(arguments, models[arguments.model], prototypes, may_answer=arguments.model in names)
    processors = {arguments.model: encoder.processor}  # with the --processor settings
    return encoder, {name: served.get(name) or make_victim(models[name], processors.get(name)) for name in names}


def _victim_name(text: str) -> str:
    return text if text.startswith(_SERVED) and text != _SERVED else options.model_name(text)


def _attacks(arguments: argparse.Namespace) -> list[str]:
    return expand(arguments.attack or ["pa"])


def _victims(arguments: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(arguments.victim or [arguments.model]))
