"""Evaluation folders of versions 1 and 2. Their files stay, and the store is written beside them.

The folder's version is raised last, so a migration that is interrupted starts again.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from ..evaluation.labels import photo_labels
from ..evaluation.store import (
    Answer,
    AttackFolder,
    Goals,
    Photo,
    QuestionSet,
    Run,
    Store,
    TaskEntry,
    VictimEntry,
    answer_key,
    encoder_key,
    paths,
)
from ..evaluation.store.answers import AnswerKey
from ..evaluation.tasks import Question, restore_task
from ..files import link, name_hash, sha256, write_bytes, write_json
from ..goals import Goal
from ..runs import folder
from ..runs.dataset import MANIFEST, AdversarialDataset
from .ledgers import Ledger, read_ledger

_BLIND = "blind.png"
_Image = tuple[str, str, str]  # its key today, and the file's name and SHA-256 that keyed its answers then


def upgrade_evaluation(store: Store) -> None:
    header = folder.read_header(store.root, "evaluate")
    if header is None or header["format_version"] == folder.FORMAT_VERSION:
        return
    ledger = read_ledger(store.root) or {"samples": [], "white_box": {}}
    shutil.rmtree(store.root / paths.RUNS, ignore_errors=True)
    _add_conditions(store, ledger)
    for sample in reversed(ledger["samples"]):
        if store.folders:
            store.add_run(_SampleMigration(store, ledger, sample).run())
    store.forget_folders()


def _add_conditions(store: Store, ledger: Ledger) -> None:
    roots = sorted((store.root / paths.ATTACKS).glob("*_eps*"))
    headers = {root: header for root in roots if (header := folder.read_header(root, "attack"))}
    newest = max(headers.values(), key=lambda header: header["format_version"], default=None)
    for root, header in headers.items():
        if "condition" in header or newest is None:
            continue
        name, dataset = root.name.rpartition("_eps")[0], AdversarialDataset(root, store.digests)
        task, victim = ledger["white_box"].get(name), None
        entries = [record["row"] for record in dataset.records()]
        goal = Goal.TARGET if "target" in header["settings"] else Goal.NOTHING
        if task:
            goal, victim = Goal.QUESTIONS, _relabel(dataset, ledger, task)
        elif any("label_sha256" in entry for entry in entries):
            goal, victim = (
                Goal.CAPTION,
                next((key for each in ledger["samples"] for key in each["victims"].values()), None),
            )
        (root / MANIFEST).unlink(missing_ok=True)  # an interrupted command may have left it behind its records
        write_bytes(
            root / MANIFEST,
            "".join(
                json.dumps(entry) + "\n" for entry in sorted(dataset.entries(), key=lambda e: e["source"])
            ).encode(),
        )
        # Version 1's fingerprints cannot be compared with later ones, but its folders had one encoder.
        encoder = encoder_key((newest if header["format_version"] == 1 else header)["settings"])
        condition = {"name": name, "goal": goal.name, "victim": victim, "task": task, "encoder": encoder}
        write_json(root / folder.SETTINGS_FILE, {**header, "condition": {**condition, "id": name_hash(root.name)}})
    store.forget_folders()


def _relabel(dataset: AdversarialDataset, ledger: Ledger, task_name: str) -> str | None:
    """Give each apgd image today's digest of the questions that it was made for. Returns the key of their victim.

    Version 2 also scored such images under other questions or on another victim. Those match nothing here.
    """
    samples = [each for each in ledger["samples"] if task_name in each["tasks"]]
    task = restore_task(task_name)
    found = None
    for sample in samples if task else ():
        asked = sample["tasks"][task_name]["questions"]
        labels = photo_labels(task, QuestionSet(task_name, "", 0, {}, {}), asked)  # type: ignore[arg-type]
        for image, (label,) in labels.values.items():
            record = dataset.record(image)
            if record is None:
                continue
            entry = record["row"]
            made_for = entry.get("version_2_label_sha256", entry["label_sha256"])
            for key in [found] if found else sample["victims"].values():
                if made_for == _version_2_digest(key, label):
                    found = key
                    entry |= {"version_2_label_sha256": made_for, "label_sha256": labels.goals.digests[image][0]}
                    write_bytes(dataset.record_path(image), json.dumps(record).encode())
    return found


def _version_2_digest(victim_key: str, label: tuple[Question, ...]) -> str:
    """It hashed the questions as Python printed them."""

    def printed(question: Question) -> str:
        boxes = [
            "Box(label={!a}, left={!a}, top={!a}, right={!a}, bottom={!a}, is_crowd={!a})".format(*box[:6])
            for box in question.boxes
        ]
        fields = {
            name: ascii(getattr(question, name))
            for name in ("image", "prompt", "references", "bare", "options", "split")
        }
        fields |= {"boxes": f"({', '.join(boxes)}{',' * (len(boxes) == 1)})", "rule": ascii(question.rule), "id": "''"}
        return f"Question({', '.join(f'{name}={value}' for name, value in fields.items())})"

    return sha256(f"({', '.join([ascii(victim_key), *map(printed, label)])})".encode())


class _SampleMigration:
    """One of the ledger's samples becomes a run, which lists every figure that has all its answers."""

    def __init__(self, store: Store, ledger: Ledger, sample: dict[str, Any]) -> None:
        self.store, self.ledger, self.sample = store, ledger, sample
        order = {name: place for place, name in enumerate(ledger["attack_folders"])}
        self.folders = sorted(store.folders.values(), key=lambda each: order.get(each.dataset.root.name, len(order)))
        self.photos: dict[str, Photo] = {}
        self.clean: dict[str, _Image] = {}
        for each in self.folders:
            self._keep_clean_images(each)
        self.questions = {
            name: QuestionSet(name, task["kind"], task["max_new_tokens"], asked, {i: self.photos[i] for i in asked})
            for name, task in sample["tasks"].items()
            if (asked := task["questions"]).keys() <= self.photos.keys()
        }

    def run(self) -> Run:
        ledger, sample, settings = self.ledger, self.sample, self.folders[0].settings
        blind = self.store.root / _BLIND
        grey = (self._keep(blind), _BLIND, self.store.digests.of(blind)) if blind.is_file() else None
        run = Run(
            ledger["model"],
            ledger["projector_attacked"],
            {"keep_size": settings["keep_size"], "max_side": settings.get("max_side"), "seed": sample["seed"]},
            sample["limit"],
            {
                name: TaskEntry(
                    each.key, grey and grey[0], sample["tasks"][name]["files"], sample["tasks"][name]["not_found"]
                )
                for name, each in self.questions.items()
            },
            {name: VictimEntry(key, name == ledger["model"]) for name, key in sample["victims"].items()},
            sample["guidance"],
            sample["unreadable"],
            ledger["versions"],
            list(dict.fromkeys(each.name for each in self.folders)),
        )
        for questions in self.questions.values():
            self.store.add_question_set(questions)
        for name, key in sample["victims"].items():
            log = self.store.answers(key)
            for task, questions in self.questions.items():
                for images in [
                    [self.clean[image] for image, _ in questions],
                    *([[grey] * len([*questions])] if grey else []),
                ]:
                    log.add(self._answers(key, questions, images))
                for each in self.folders:
                    goals = self._goals(each)
                    files = self.store.attacked_images(questions, each, goals)
                    found = [(file.key, Path(file.file).name, file.key) for file in files if file]
                    answers = list(self._answers(key, questions, found)) if all(files) else []
                    log.add(answers)
                    if len(answers) == len(files):
                        run.add(name, task, each.id, goals)
        return run

    def _keep_clean_images(self, attack: AttackFolder) -> None:
        ranks = {name: f"{place:08}" for place, name in enumerate(self.sample["order"])}
        for entry in attack.dataset.entries():
            name, path = entry["source"], attack.dataset.root / entry["clean"]
            is_this_photo = self.sample["sources"].get(name, entry["source_sha256"]) == entry["source_sha256"]
            if name in ranks and name not in self.photos and is_this_photo and path.is_file():
                self.photos[name] = Photo(entry["source_sha256"], self._keep(path), entry["clean_sha256"], ranks[name])
                self.clean[name] = self.photos[name].pixels, path.name, entry["clean_sha256"]

    def _keep(self, path: Path) -> str:
        from ..images import content_hash  # loads torch, which only this one report needs

        with Image.open(path) as image:
            pixels = content_hash(image.convert("RGB"))[:32]
        if not (kept := self.store.root / self.store.clean(pixels).file).exists():
            link(path, kept)
        return pixels

    def _goals(self, attack: AttackFolder) -> Goals | None:
        if not attack.goal.needs_labels:
            return None
        digests = {name: [goal or ""] for name, _, goal in attack.files}
        questions = self.questions.get(attack.task or "")
        if questions is None or (task := restore_task(questions.task)) is None:
            return Goals(digests)
        own = photo_labels(task, questions, questions.questions).goals
        return replace(own, digests=digests | own.digests)

    def _answers(self, key: str, questions: QuestionSet, images: list[_Image]) -> Iterator[tuple[AnswerKey, Answer]]:
        stored, last = {}, None
        for (_, question), image in zip(questions, images, strict=True):
            if image != last:
                stored, last = self._read(key, name_hash(key, questions.max_new_tokens, *image[1:])), image
            if answer := stored.get(name_hash(question.prompt)):
                yield answer_key(image[0], question.prompt, questions.max_new_tokens), answer

    def _read(self, key: str, stem: str) -> dict[str, Answer]:
        """Version 1 kept an object of prompts and answers for each image. Version 2 appended lines, by victim."""
        root = self.store.root / paths.ANSWERS
        if not re.fullmatch("v2-[0-9a-f]{32}", key):
            known = folder.read_record(root / f"{stem}.json") or {}
            return {name_hash(prompt): Answer(prompt, text) for prompt, text in known.items()}
        stored, path = {}, root / key / f"{stem}.jsonl"
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with suppress(ValueError, TypeError):
                prompt_key, prompt, text = json.loads(line)
                stored[prompt_key] = Answer(prompt, text)
        return stored
