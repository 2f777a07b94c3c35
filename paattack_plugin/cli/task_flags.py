"""The flags that name tasks and their files."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ..box_scales import BOX_SCALES
from . import options

if TYPE_CHECKING:
    from ..evaluation.tasks import Task

# One for each of evaluation.tasks.TASKS, which takes too long to import for --help.
TASK_FLAGS = {
    "captions": "COCO's captions, Karpathy's JSON, or rows of image and caption",
    "vqa": "VQAv2's two files, TextVQA, GQA, ChartQA, DocVQA, or rows of image, question and answers",
    "pope": "POPE, MME, or rows of image, question and a yes or no answer; several files are splits",
    "choices": "ScienceQA, MMBench, or rows of image, question, options and answer",
    "classes": "a folder for each class (default: in IMAGES), ImageNet's val.txt, or rows of image and label",
    "detection": "COCO's boxes, a file for each subset",
}
# By name, the task that has the rule.
RULES = {
    **dict.fromkeys(("vqa", "textvqa", "exact", "relaxed", "anls"), "vqa"),
    **dict.fromkeys(("f1", "mme"), "pope"),
    **dict.fromkeys(("plain", "circular"), "choices"),
}


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tasks (at least one)", "Rows are parquet, TSV, CSV, JSON or JSON Lines.")
    for name, layout in TASK_FLAGS.items():
        count = "*" if name == "classes" else "+"
        group.add_argument(f"--{name}", nargs=count, action="extend", type=Path, metavar="FILE", help=layout)
    group.add_argument(
        "--rule",
        choices=RULES,
        action="append",
        metavar="NAME",
        help="how a task is scored: %(choices)s; one a task (default: by the file's columns)",
    )
    group.add_argument(
        "--max-new-tokens", type=options.count, metavar="N", help="the longest answer (default: each task's own)"
    )
    group.add_argument(
        "--box-scale", choices=BOX_SCALES, help="the scale of the victims' boxes (default: each model's own, or 1000)"
    )


def check_task_flags(arguments: argparse.Namespace) -> None:
    if all(getattr(arguments, name) is None for name in TASK_FLAGS):
        raise ValueError(f"Give at least one of {', '.join(f'--{name}' for name in TASK_FLAGS)}.")
    if arguments.box_scale and not arguments.detection:
        raise ValueError("--box-scale has no effect without --detection.")
    for task, rules in _rules_by_task(arguments).items():
        if not getattr(arguments, task):
            raise ValueError(f"--rule {rules[0]} has no effect without --{task}.")
        if len(rules) > 1:
            raise ValueError(f"--{task} takes one rule, not both {rules[0]} and {rules[1]}.")
    if arguments.images is not None:
        options.check_folder(arguments.images)
    elif arguments.classes == []:
        raise ValueError("--classes needs a folder or a file, since there is no IMAGES.")


def read_tasks(arguments: argparse.Namespace) -> list[Task]:
    from ..evaluation.tasks import TASKS

    given = {task: files for task in TASKS if (files := getattr(arguments, task.name)) is not None}
    rules = {task: names[0] for task, names in _rules_by_task(arguments).items()}
    return [
        task(*(files or [arguments.images]), rule=rules.get(task.name), max_new_tokens=arguments.max_new_tokens)
        for task, files in given.items()
    ]


def _rules_by_task(arguments: argparse.Namespace) -> dict[str, list[str]]:
    given = dict.fromkeys(arguments.rule or ())
    return {RULES[rule]: [each for each in given if RULES[each] == RULES[rule]] for rule in given}
