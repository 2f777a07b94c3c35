"""The lines of a victim's table: one for each attack and budget, and the worst cases over them."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ...files import name_hash
from ...goals import Goal
from ...metrics.srr import score_reduction_rate
from ..store.attack_folders import stated
from ..tasks import Answered, Scored, Task
from .answer_sets import AnswerSet, Attacked, Block
from .labels import OF_ONE_MODEL

WORST_CASE = "worst-case"
ENCODER_WORST_CASE = "encoder-worst-case"
THREATS = ("control", "transfer", "encoder", "white-box")  # by what the attacker knew, the least first


@dataclass(frozen=True)
class Scores:
    """Of a task or one of its splits, as the mean over a random victim's draws."""

    scored: Scored
    unreadable: float
    questions: int
    splits: dict[str, "Scores"]

    @classmethod
    def of(cls, task: Task, draws: Sequence[Answered]) -> "Scores":
        readable = [task.is_readable(*pair) for answered in draws for pairs in answered.values() for pair in pairs]
        parts = [task.splits(answered) for answered in draws]
        splits = {name: cls.of(task, [each[name] for each in parts]) for name in parts[0]}
        scored = _mean([task.scored(answered) for answered in draws])
        return cls(scored, readable.count(False) / len(readable), len(readable) // len(draws), splits)


def _mean(draws: Sequence[Scored]) -> Scored:
    if len(draws) == 1:
        return draws[0]
    details = {name: fmean(each.details[name] for each in draws) for name in draws[0].details}

    def resample(counts: Any) -> Any:
        return sum(each.resample(counts) for each in draws) / len(draws)

    return Scored(draws[0].images, fmean(each.score for each in draws), details, resample)


@dataclass(frozen=True)
class Cell:
    """One task under one attack, or under the worst of several."""

    block: Block
    members: list[Attacked]
    clean: Scores
    blind: Scores | None
    attacked: Scores

    @property
    def pair(self) -> tuple[Scored, Scored]:
        return self.clean.scored, self.attacked.scored

    @property
    def srr(self) -> float | None:
        return score_reduction_rate(self.clean.scored.score, self.attacked.scored.score)

    @property
    def threat(self) -> str:
        return max((each.threat for each in self.members), key=THREATS.index)

    @property
    def method(self) -> Hashable:
        """Equal for the same attacks on another model, which has prototypes of its own."""
        folders = (each.figure.folder for each in self.members)
        return frozenset(name_hash(each.name, stated(each.options | dict.fromkeys(OF_ONE_MODEL))) for each in folders)


@dataclass
class Line:
    attack: str
    label: str
    eps: float
    model: str
    cells: dict[str, Cell] = field(default_factory=dict)  # by task

    @property
    def is_worst_case(self) -> bool:
        return self.attack in (WORST_CASE, ENCODER_WORST_CASE)

    @property
    def threat(self) -> str:
        return max((each.threat for each in self.cells.values()), key=THREATS.index)


def lines_of(blocks: Sequence[Block]) -> list[Line]:
    """For one victim: by budget, and then by what the attacker knew."""
    groups = list(_groups([each for block in blocks for each in block.attacked]))
    for block in blocks:
        clean = Scores.of(block.task, _worst(block, [block.clean]))
        blind = Scores.of(block.task, _worst(block, [block.blind])) if block.blind else None
        for line, labels in groups:
            members = [each for each in block.attacked if each.figure.folder.eps == line.eps and each.label in labels]
            if any(not (line.is_worst_case and each.threat == "control") for each in members):  # noise is no worst case
                attacked = Scores.of(block.task, _worst(block, _alternatives(block, members)))
                line.cells[block.task.name] = Cell(block, members, clean, blind, attacked)
    found = [line for line, _ in groups if line.cells]
    return sorted(found, key=lambda line: (line.eps, THREATS.index(line.threat), line.is_worst_case))


def _groups(attacked: Sequence[Attacked]) -> Iterator[tuple[Line, set[str]]]:
    """Each line with its attacks. A worst case stays on one model; it has the noise, but needs two other attacks."""
    on_model: dict[tuple[str, float], dict[str, Attacked]] = defaultdict(dict)
    for each in attacked:
        on_model[each.figure.folder.encoder, each.figure.folder.eps].setdefault(each.label, each)
    has_several = len({encoder for encoder, _ in on_model}) > 1
    for (_, eps), members in sorted(on_model.items()):
        for label, each in members.items():
            yield Line(each.figure.folder.name, label, eps, each.model), {label}
        blind_to_task = {label for label, each in members.items() if not each.figure.folder.goal.is_white_box}
        worst = {WORST_CASE: set(members)}
        if blind_to_task != members.keys():
            worst = {ENCODER_WORST_CASE: blind_to_task, **worst}
        for name, labels in worst.items():
            if sum(not members[label].figure.folder.is_control for label in labels) > 1:
                yield Line(name, f"{name} on {each.model}" if has_several else name, eps, each.model), labels


def _alternatives(block: Block, members: Sequence[Attacked]) -> list[AnswerSet]:
    """An attack by question also counts its images at smaller budgets, in whichever order they were made."""

    def continues(larger: Attacked, smaller: Attacked) -> bool:
        one, other = larger.figure.folder, smaller.figure.folder
        same = all(getattr(one, name) == getattr(other, name) for name in ("name", "encoder", "victim", "defence"))
        return one.goal is Goal.EACH_QUESTION and same and other.eps < one.eps

    found = [*members, *(other for each, other in itertools.product(members, block.attacked) if continues(each, other))]
    if block.victim.is_random:  # so that a tie goes to the attacker who knew the most
        found.sort(key=lambda each: -THREATS.index(each.threat))
    return [each.answers for each in found]


def _worst(block: Block, alternatives: Sequence[AnswerSet]) -> list[Answered]:
    """For each scoring draw. A random victim's worst attack on each question is chosen on the other draws."""
    texts, answered = [*map(block.texts, alternatives)], block.questions.answered
    scoring, choosing = block.victim.scoring_draws, block.victim.choosing_draws
    if len(texts) == 1:
        return [answered(texts[0][draw]) for draw in scoring]
    if not choosing:
        return [block.task.worst([answered(each[0]) for each in texts])]
    judge = block.task.judge(block.questions.questions)
    chosen = [
        min(texts, key=lambda each: sum(judge(question, each[draw][place]) for draw in choosing))
        for place, (_, question) in enumerate(block.questions)
    ]
    return [answered(each[draw][place] for place, each in enumerate(chosen)) for draw in scoring]
