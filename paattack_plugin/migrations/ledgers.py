"""What evaluation folders of versions 1 and 2 recorded of their commands, as version 2's ledger."""

import json
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ..evaluation.store import kind_of, paths
from ..evaluation.tasks import Question, load_questions, restore_task
from ..evaluation.tasks.option_lists import inline_options, without_labels
from ..metrics import read_choice
from ..runs.folder import read_record

LEDGER = "ledger.json"
Ledger = dict[str, Any]


def read_ledger(out: Path) -> Ledger | None:
    """Its samples come latest first, with their questions loaded. None where no command got that far."""
    if not (out / LEDGER).exists():
        results = read_record(out / paths.RESULTS)
        return _from_version_1(out, results) if results and results.get("format_version") == 1 else None
    if (ledger := read_record(out / LEDGER)) is None:
        raise ValueError(f"{out / LEDGER} is damaged. Delete it and evaluate again; the attacked images are kept.")
    for name, task in (each for sample in ledger["samples"] for each in sample["tasks"].items()):
        task.update({**_class_fields(name, task["kind"]), "questions": load_questions(task["questions"])})
    return ledger


def _class_fields(name: str, kind: str | None) -> dict[str, Any]:
    """Version 1 named a task, but neither its class nor its answers' length."""
    if kind:
        return {}
    if (task := restore_task(name)) is None:
        raise ValueError(f"This folder holds the task {name}. Import its class, and call rescore() from Python.")
    return {"kind": kind_of(task), "max_new_tokens": task.max_new_tokens}


def _from_version_1(out: Path, results: dict[str, Any]) -> Ledger:
    """The first release kept no ledger. Its results and transcript describe its last command."""
    settings = results["settings"]
    victim = next(iter(settings["victims"]))
    tasks = {
        name: {"questions": {}, "files": files, "not_found": [], **_class_fields(name, None)}
        for name, files in settings["tasks"].items()
    }
    for line in map(json.loads, (out / paths.TRANSCRIPT).read_bytes().splitlines()):
        if (line["victim"], line["attack"]) == (victim, "clean"):
            tasks[line["task"]]["questions"].setdefault(line["image"], []).append(_question(line))
    names = sorted({name for task in tasks.values() for name in task["questions"]})
    sample = {"tasks": tasks, "sources": {}, "order": names, **results["left_out"]}
    sample |= {name: settings[name] for name in ("limit", "seed", "victims")}
    unknown = {"projector_attacked": False, "white_box": {}, "captions": {}}
    known = {"model": settings["model"], "attack_folders": list(settings["attacks"]), "versions": results["versions"]}
    return {**unknown, **known, "samples": [sample]}


def _question(line: dict[str, Any]) -> Question:
    image, prompt, references = line["image"], line["prompt"], tuple(line["references"])
    if line["task"] == "choices":
        options = without_labels(inline_options(prompt))
        named = read_choice(references[0], options)
        return Question(image, prompt, references if named is None else (ascii_uppercase[named],), options=options)
    bare = prompt.removesuffix("\nAnswer Yes or No.") if line["task"] == "pope" else None
    return Question(image, prompt, references, bare=bare)
