"""What an evaluation folder was asked to do, over all its commands: enough to score it with no model or annotations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..files import write_bytes
from ..runs.folder import read_record
from .attack_folders import read_folders
from .layout import LEDGER, RESULTS, TRANSCRIPT
from .sample import Asked, Sample, TaskSample, kind_of
from .tasks import Question, Task, dump_questions, load_questions, restore_task

FORMAT_VERSION = 1


@dataclass
class Ledger:
    model: str = ""
    projector_attacked: bool = False
    attack_folders: list[str] = field(default_factory=list)  # in the order of the table
    white_box: dict[str, str] = field(default_factory=dict)  # the task of each attack that was given the questions
    captions: dict[str, str] = field(default_factory=dict)  # vt's labels, by the photo's SHA-256
    versions: dict[str, str] = field(default_factory=dict)  # of the last command that attacked and asked
    samples: list[Sample] = field(default_factory=list)  # the latest first

    @classmethod
    def read(cls, out: Path) -> "Ledger":
        """Empty where no evaluation has begun."""
        if not (out / LEDGER).exists():
            results = read_record(out / RESULTS)
            return _from_version_1(out, results) if results and results.get("format_version") == 1 else cls()
        stored = read_record(out / LEDGER)
        if stored is None:
            raise ValueError(f"{out / LEDGER} is damaged. Delete it and evaluate again; the finished work is kept.")
        if stored.pop("format_version") > FORMAT_VERSION:
            raise ValueError(f"{out} was written by a newer release; upgrade paattack_plugin.")
        return cls(**{**stored, "samples": list(map(_load_sample, stored["samples"]))})

    def write(self, out: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **vars(self), "samples": list(map(_dump_sample, self.samples))}
        write_bytes(out / LEDGER, json.dumps(stored).encode())

    def add(self, sample: Sample) -> None:
        """It takes over the last one's other tasks and victims. One that it does not repeat stays behind it."""
        if self.samples:
            last = self.samples[0]
            tasks = {**last.tasks, **sample.tasks}
            digests = {**last.sources, **sample.sources}
            sources = {name: digests[name] for task in tasks.values() for name in task.questions}
            # Where the images are the same, so are the resamples and the intervals.
            order = last.order if sources == last.sources else list(dict.fromkeys([*sample.order, *sources]))
            victims = {**last.victims, **sample.victims}
            sample = replace(sample, tasks=tasks, sources=sources, victims=victims, order=order)
        self.samples = [sample, *(earlier for earlier in self.samples if not sample.repeats(earlier))]

    def tasks(self, given: Sequence[Task] = ()) -> dict[str, Task]:
        """One to score each task of the samples. Those not `given` are made again from their classes."""
        found = {task.name: task for task in given}
        for name, stored in (each for sample in self.samples for each in sample.tasks.items()):
            if name not in found:
                found[name] = _restored(name, stored.kind)
                if stored.max_new_tokens:
                    vars(found[name])["max_new_tokens"] = stored.max_new_tokens
        return found


def _restored(name: str, kind: str | None) -> Task:
    task = restore_task(name)
    if task is None or kind not in (None, kind_of(task)):
        raise ValueError(
            f"This folder holds the task {name}, which only your own code can score. Use it from Python, "
            "and give that task to evaluate() or rescore()."
        )
    return task


def _dump_sample(sample: Sample) -> dict:
    tasks = {name: {**vars(task), "questions": dump_questions(task.questions)} for name, task in sample.tasks.items()}
    return {**vars(sample), "tasks": tasks}


def _load_sample(stored: dict) -> Sample:
    tasks = {
        name: TaskSample(**{**task, "questions": load_questions(task["questions"])})
        for name, task in stored["tasks"].items()
    }
    return Sample(**{**stored, "tasks": tasks})


def _from_version_1(out: Path, results: dict) -> Ledger:
    """The first release kept no ledger. Its results and transcript describe its last command."""
    settings = results["settings"]
    victim = next(iter(settings["victims"]))
    questions: dict[str, Asked] = {name: {} for name in settings["tasks"]}
    tasks = {name: restore_task(name) for name in questions}
    for line in map(json.loads, (out / TRANSCRIPT).read_bytes().splitlines()):
        if (line["victim"], line["attack"]) == (victim, "clean"):
            recall = task.recall if (task := tasks[line["task"]]) else Question
            question = recall(line["image"], line["prompt"], tuple(line["references"]))
            questions[line["task"]].setdefault(line["image"], []).append(question)
    names = sorted({name for asked in questions.values() for name in asked})
    folders = read_folders(out, settings["attacks"])
    digests = {name: row["source_sha256"] for folder in folders[::-1] for name, row in folder.rows.items()}
    sample = Sample(
        {name: TaskSample(asked, settings["tasks"][name]) for name, asked in questions.items()},
        {name: digests.get(name, "") for name in names},
        settings["limit"],
        settings["seed"],
        **results["left_out"],
        victims=settings["victims"],
        order=names,
    )
    order = [each.dataset.root.name for each in folders]
    return Ledger(settings["model"], attack_folders=order, versions=results["versions"], samples=[sample])
