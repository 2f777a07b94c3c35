import itertools
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ...checks import whole_levels
from ...files import Digests, name_hash, write_bytes
from ...goals import Goal
from ...runs import folder
from ...runs.dataset import OUTPUTS, AdversarialDataset
from . import paths
from .answers import AnswerLog
from .attack_folders import AttackedFile, AttackFolder, encoder_key, stated
from .records import Goals, QuestionSet, Run


class ImageFile(NamedTuple):
    """An image that victims are asked about."""

    key: str  # of the answers on it
    file: str  # relative to the evaluation folder
    attacked: AttackedFile | None = None


class Store:
    """It serves one command, which holds the folder's lock."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.digests = Digests()
        self._question_sets: dict[str, QuestionSet | None] = {}

    def claim(self) -> None:
        """Start the folder, or bring an earlier version's up to date."""
        from ...migrations.evaluation_folders import upgrade_evaluation  # which writes through this class

        if self.run_files() and folder.read_record(self.root / folder.SETTINGS_FILE) is None:  # it holds no result
            (self.root / folder.SETTINGS_FILE).unlink(missing_ok=True)
            folder.write_header(self.root, "evaluate", {})
        folder.check_is_ours(self.root, "evaluate", paths.OUTPUTS)
        upgrade_evaluation(self)
        folder.write_header(self.root, "evaluate", {})

    @staticmethod
    def clean(pixels: str) -> ImageFile:
        return ImageFile(pixels, f"{paths.PHOTOS}/{pixels}.png")

    def clean_images(self, questions: QuestionSet) -> list[ImageFile]:
        """One for each question."""
        return [self.clean(questions.photos[image].pixels) for image, _ in questions]

    def attacked_images(
        self, questions: QuestionSet, attack: AttackFolder, goals: Goals | None
    ) -> list[ImageFile | None]:
        """One for each question: the image that was made of that photo for that goal, or None."""
        found: list[ImageFile | None] = []
        prefix = f"{paths.ATTACKS}/{attack.dataset.root.name}/adversarial"
        for image, asked in questions.questions.items():
            digests = [None] if goals is None else goals.digests.get(image, [""])
            files = (attack.files.get((image, questions.photos[image].source, digest)) for digest in digests)
            images = [each and ImageFile(each.digest, f"{prefix}/{each.name}.png", each) for each in files]
            found += itertools.islice(itertools.cycle(images), len(asked))
        return found

    def answers(self, victim_key: str) -> AnswerLog:
        return AnswerLog(self.root / paths.ANSWERS / name_hash(victim_key))

    def question_set(self, key: str) -> QuestionSet | None:
        if key not in self._question_sets:
            stored = folder.read_record(self.root / self.question_set_file(key))
            self._question_sets[key] = QuestionSet.from_json(key, stored) if stored else None
        return self._question_sets[key]

    @staticmethod
    def question_set_file(key: str) -> str:
        return f"{paths.QUESTIONS}/{key}.json"

    def add_question_set(self, questions: QuestionSet) -> None:
        if self.question_set(questions.key) is None:
            write_bytes(self.root / self.question_set_file(questions.key), questions.to_json())
            del self._question_sets[questions.key]

    def run_files(self) -> list[Path]:
        return sorted((self.root / paths.RUNS).glob("[0-9]*.json"))

    def runs(self) -> Iterator[Run]:
        """The latest first."""
        for path in reversed(self.run_files()):
            if (stored := folder.read_record(path)) is None:
                raise ValueError(f"{path} is damaged. Delete it and repeat its command; the finished work is kept.")
            yield Run.from_json(stored)

    def add_run(self, run: Run) -> None:
        """Unless it only repeats the latest."""
        files, content = self.run_files(), run.to_json()
        if not files or files[-1].read_bytes() != content:
            write_bytes(self.root / paths.RUNS / f"{int(files[-1].stem) + 1 if files else 1:06}.json", content)

    @cached_property
    def folders(self) -> dict[str, AttackFolder]:
        """By id."""
        datasets = (AdversarialDataset(path, self.digests) for path in sorted((self.root / paths.ATTACKS).glob("*/")))
        headers = ((dataset, folder.read_record(dataset.root / folder.SETTINGS_FILE)) for dataset in datasets)
        found = [AttackFolder(dataset, header) for dataset, header in headers if header and "condition" in header]
        return {each.id: each for each in reversed(found)}  # of a folder and its copy, the one with the shorter name

    def unlisted_folders(self) -> list[str]:
        """Those that give no figure, as their settings or the runs that named them are lost."""
        named = {scoring.folder for run in self.runs() for scoring in run.scorings}
        listed = {each.dataset.root for key, each in self.folders.items() if key in named}
        found = sorted(path for path in (self.root / paths.ATTACKS).glob("[!.]*") if path.is_dir())
        return [f"{paths.ATTACKS}/{path.name}" for path in found if path not in listed]

    def forget_folders(self) -> None:
        vars(self).pop("folders", None)

    def folder_for(
        self, name: str, goal: Goal, settings: folder.Settings, victim: str | None, task: str | None, model: str
    ) -> AttackFolder:
        """The one that has these settings, or a new one."""
        settings = json.loads(json.dumps(settings))
        condition = {"name": name, "goal": goal.name, "victim": victim, "task": task, "encoder": encoder_key(settings)}
        for each in self.folders.values():
            if each.condition.items() >= condition.items() and stated(each.settings) == stated(settings):
                folder.remove_leftovers(each.dataset.root, OUTPUTS)
                return each
        condition["id"] = key = name_hash(condition, stated(settings))
        root = self.root / paths.ATTACKS / f"{name}_eps{whole_levels(settings['eps'])}"
        root = root.with_name(f"{root.name}-{key[:8]}") if root.exists() else root
        folder.write_header(root, "attack", settings, model=model, condition=condition)
        header = {"settings": settings, "condition": condition}
        return self.folders.setdefault(key, AttackFolder(AdversarialDataset(root, self.digests), header))
