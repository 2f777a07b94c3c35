"""The evaluation: try the victims on clean images, attack each image once, ask again, and write it all down."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from ..attacks import WhiteBoxAPGD, make_attack
from ..checks import check_count, whole_levels
from ..encoders import Encoder
from ..files import StrPath, sha256
from ..images import read_image
from ..prototypes import Prototypes
from ..runs import folder, shards
from ..runs.attack_run import attack_files
from ..runs.attack_settings import check_folder
from ..runs.clean_cache import CleanCache
from ..runs.dataset import AdversarialDataset
from ..runs.lock import locked
from ..runs.sources import clean_image, clean_sizes
from . import layout
from .attack_folders import NOISE, clean_files, read_folders
from .clean_images import check_frame_keeps_boxes, clean_files_for, write_blind
from .conditions import AttackMaker, Condition, make_conditions
from .labels import WhiteBox, choose_white_box_task, clean_captions
from .ledger import Ledger
from .outputs import write_outputs
from .panel import Panel, TaskQuestions
from .sample import Candidates, Sample, say
from .table import Results
from .tasks import Task
from .victims import make_victim


def evaluate(
    images: StrPath | None,
    model: nn.Module | Encoder,
    tasks: Sequence[Task],
    *,
    out: StrPath,
    attacks: Sequence[str] | Mapping[str, AttackMaker] = ("pa",),
    eps: float | Sequence[float] = 2 / 255,
    prototypes: Prototypes | StrPath | None = None,
    victims: Mapping[str, Any] | None = None,
    keep_size: bool = True,
    max_side: int | None = None,
    apgd_task: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    answer_batch_size: int = 8,
    figures: bool = False,
    model_name: str | None = None,
    **attack_options: Any,
) -> Results:
    """Add this evaluation to `out`, continuing whatever is there, and return what results.json holds.

    Arguments:
        images: a folder, or None where the tasks hold their pictures.
        model: whose encoder is attacked; also the victim, unless `victims` are given.
        attacks: names, or labels with a function called as `make(encoder, eps=..., seed=...)`.
        victims: by name, each a Victim or a function of lists of Pillow images and prompts.
        keep_size: False is the paper's protocol, which brings each photo to the encoder's size first.
        max_side: larger photos are shrunk to this first, and are then the clean ones.
        apgd_task: the name of the task whose questions apgd attacks; by default the first.
        limit: the most images for each task.
        attack_options: passed to every attack that takes them, such as `steps` or `precision`.
    """
    out = Path(out)
    if not tasks or len({task.name for task in tasks}) != len(tasks):
        raise ValueError("Give at least one task, and each kind of task once.")
    for name, count in {"limit": limit, "max_side": max_side}.items():
        if count is not None:
            check_count(name, count)
    check_count("answer_batch_size", answer_batch_size)
    if victims is not None and not isinstance(victims, Mapping):
        raise TypeError('victims must map names to victims, such as {"my model": answer}.')
    with shards.process_group(), locked(out):
        candidates = Candidates(None if images is None else Path(images), tasks, out)
        encoder = Encoder.of(model).for_files(keep_size)
        model_name = model_name or getattr(encoder.model, "name_or_path", "") or type(encoder.model).__name__
        victims = victims or {model_name: make_victim(encoder.model, processor=encoder.processor)}
        panel = Panel(victims, out / layout.ANSWERS, answer_batch_size)
        loaded = None if prototypes is None else Prototypes.of(prototypes)
        run = _Run(out, encoder, model_name, panel, candidates, keep_size, max_side)
        options = {**attack_options, "seed": seed}
        conditions = make_conditions(
            encoder, attacks, eps, out, options, {"prototypes": loaded, "loss": run.white_box.loss}
        )
        run.check(conditions, options, apgd_task)
        sample = run.draw(limit, seed, [loaded, *(getattr(each.attack, "prototypes", None) for each in conditions)])
        run.attack_and_ask(conditions, sample, figures)
        return shards.on_leader(lambda: write_outputs(out, tasks))


class _Run:
    """One command's work in a locked folder. Every process of a torchrun makes the same calls."""

    def __init__(
        self,
        out: Path,
        encoder: Encoder,
        model_name: str,
        panel: Panel,
        candidates: Candidates,
        keep_size: bool,
        max_side: int | None,
    ) -> None:
        self.out = out
        self.encoder = encoder
        self.panel = panel
        self.candidates = candidates
        self.protocol: dict[str, Any] = {"keep_size": keep_size, "max_side": max_side}
        self.white_box = WhiteBox(panel, encoder.model)
        shards.on_leader(lambda: folder.check_settings(out, "evaluate", {}, layout.OUTPUTS, _no_settings))
        self.ledger = Ledger.read(out)
        self.ledger.model, self.ledger.projector_attacked = model_name, encoder.tower.reads_projector
        self.ledger.versions = folder.versions()

    def check(self, conditions: Sequence[Condition], options: Mapping[str, Any], apgd_task: str | None) -> None:
        """Every refusal that needs no image comes now, not hours into the run."""
        tasks = self.candidates.tasks
        self.ledger.tasks(tasks)  # refuses a stored task that cannot be scored
        if not self.protocol["keep_size"] and any(each.boxes for task in tasks for each in task.questions):
            check_frame_keeps_boxes(self.encoder)
        folders = read_folders(self.out, self.ledger.attack_folders)
        held = {each.name for each in folders}
        self.ledger.white_box = {name: task for name, task in self.ledger.white_box.items() if name in held}
        for each in conditions:
            if isinstance(each.attack, WhiteBoxAPGD):
                self.white_box.victim()
                task = choose_white_box_task(tasks, apgd_task, self.ledger.white_box.get(each.name))
                self.ledger.white_box[each.name] = task.name
        if apgd_task and not any(each.name in self.ledger.white_box for each in conditions):
            raise ValueError("apgd_task has no effect without the attack apgd.")
        # The folder's first noise has its encoder, protocol, seed and precision, which hold for every budget.
        first = [each for each in folders if each.name == NOISE][:1]
        noise = [
            Condition(NOISE, make_attack(NOISE, self.encoder, eps=f.eps, **options), f.dataset.root) for f in first
        ]
        for each in [*noise, *conditions]:
            source = self.candidates.only_folder
            shards.on_leader(partial(check_folder, each.attack, each.root, source_folder=source, **self.protocol))
        shards.on_leader(lambda: folder.claim(self.out, "evaluate", {}, layout.OUTPUTS, _no_settings))

    def draw(self, limit: int | None, seed: int, prototypes: Sequence[Prototypes | None]) -> Sample:
        used = {id(each): each for each in prototypes if each is not None and each.guidance}.values()

        def is_guidance(image: Image.Image) -> bool:
            # The guidance may have been this photo's crop. A model read after its projector has no one crop.
            views = [image, self.encoder.frame(image)] if used and not self.encoder.tower.reads_projector else [image]
            return any(each.recognises(view) for each in used for view in views)

        # They stay out, or a command with no prototypes would score other images than the attacks before it.
        known = {name for sample in self.ledger.samples for name in sample.guidance}
        return shards.on_leader(lambda: self.candidates.draw(limit, seed, is_guidance, known))

    def attack_and_ask(self, conditions: Sequence[Condition], sample: Sample, figures: bool) -> None:
        sources = {name: self.candidates.path(name) for name in sorted(sample.sources)}
        questions = [(task, sample.tasks[task.name].questions) for task in self.candidates.tasks]
        shards.on_leader(lambda: clean_sizes(sources, **self.protocol))
        self.ledger.attack_folders = list(
            dict.fromkeys([*self.ledger.attack_folders, *(c.root.name for c in conditions)])
        )
        labels = self._before_attacks(conditions, sample, sources, questions)
        say(f"Budgets: {', '.join(dict.fromkeys(f'{whole_levels(each.attack.eps)}/255' for each in conditions))}.")
        cache = CleanCache()
        for each in conditions:
            own = labels.get(each.name)
            chosen = sources if own is None else {name: sources[name] for name in own}
            failed = attack_files(
                each.attack,
                chosen,
                each.root,
                labels=own,
                source_folder=self.candidates.only_folder,
                cache=cache,
                figures=figures,
                model_name=self.ledger.model,
                **self.protocol,
            )
            if failed:
                raise OSError(f"{failed[0]} became unreadable during the run; run the command again.")
            covered = [(task, asked) for task, asked in questions if asked.keys() <= chosen.keys()]
            self.panel.ask(covered, AdversarialDataset(each.root).adversarial)
        folders = read_folders(self.out, self.ledger.attack_folders)
        for earlier in (each for each in folders if each.dataset.root not in {c.root for c in conditions}):
            covered = [(task, asked) for task, asked in questions if earlier.holds(asked, sample.sources)]
            self.panel.ask(covered, earlier.dataset.adversarial)
        # Another version of Pillow may have written a clean file in other bytes.
        if not self.panel.has_answered(questions, clean := clean_files(folders, sample.sources).__getitem__):
            self.panel.ask(questions, clean)

    def _before_attacks(
        self, conditions: Sequence[Condition], sample: Sample, sources: Mapping[str, Path], questions: TaskQuestions
    ) -> dict[str, Mapping[str, Any]]:
        """Get the clean and blind answers, and enter the sample in the ledger. Returns the labels, by attack."""
        known = shards.on_leader(
            lambda: clean_files(read_folders(self.out, self.ledger.attack_folders), sample.sources)
        )
        prepare = partial(clean_image, encoder=self.encoder, **self.protocol)
        with clean_files_for(self.out, sources, known, prepare) as clean:
            self.panel.meet(self.encoder, self.protocol["keep_size"], questions, clean.__getitem__)
            self._check_other_tasks(sample)
            for name in self.panel.victims:
                self.panel.ask_clean(name, questions, clean.__getitem__)
            needy = {each.name for each in conditions if each.attack.goal.needs_labels}
            labels = {name: self._labels(name, sample, questions, clean) for name in sorted(needy)}
            # By content, so that the intervals do not depend on what the images are called.
            sample.order = shards.on_leader(lambda: sorted(clean, key=lambda name: sha256(clean[name].read_bytes())))
            shards.on_leader(lambda: write_blind(self.out, clean[sample.order[0]]))
        self.panel.ask(questions, lambda _: self.out / layout.BLIND)
        sample.victims = {name: store.victim_key for name, store in self.panel.stores.items()}
        self.ledger.add(sample)
        shards.on_leader(lambda: self.ledger.write(self.out))
        return labels

    def _check_other_tasks(self, sample: Sample) -> None:
        """A victim that has changed must not be scored beside its earlier answers to other tasks."""
        for last in self.ledger.samples[:1]:
            files = clean_files(read_folders(self.out, self.ledger.attack_folders), last.sources)
            tasks = self.ledger.tasks(self.candidates.tasks)
            others = [
                (tasks[name], {image: asked for image, asked in stored.questions.items() if image in files})
                for name, stored in last.tasks.items()
                if name not in sample.tasks
            ]
            self.panel.check_stored(others, files.__getitem__)

    def _labels(
        self, attack: str, sample: Sample, questions: TaskQuestions, clean: Mapping[str, Path]
    ) -> Mapping[str, Any]:
        if attack not in self.ledger.white_box:
            return clean_captions(self.panel, sample.sources, clean.__getitem__, self.ledger.captions)
        task = next(each for each, _ in questions if each.name == self.ledger.white_box[attack])
        matched = self.candidates.matched[task.name]
        names: set[str] = set()
        say(f"{attack} attacks the {task.name} questions.")
        for other, asked in questions:
            if asked.keys() <= matched.keys():
                names |= asked.keys()
            else:
                say(f"{attack} gets no {other.name} score: some of that task's images have no {task.name} question.")
        labels = {name: self.white_box.label(task, name, matched[name]) for name in sorted(names)}
        first = min(names)
        with torch.no_grad():  # a victim that has no loss says so before the other attacks run
            self.white_box.loss(read_image(clean[first])[None].to(self.encoder.device), labels[first])
        return labels


def _no_settings(version_1: folder.Settings) -> folder.Settings:
    """The attack folders hold the settings, so a run that stopped before its first attack binds the next to none."""
    return {}
