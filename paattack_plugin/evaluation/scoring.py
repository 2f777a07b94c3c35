"""From stored answers to the rows, averages and comparisons of results.json."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..metrics.srr import Bootstrap, percentile_interval, score_reduction_rate
from .answer_sets import TaskAnswers
from .attack_folders import NOISE, AttackFolder
from .table import Row
from .tasks import Answered, Scored, Task

WORST_CASE = "worst-case"
ENCODER_WORST_CASE = "encoder-worst-case"


@dataclass(frozen=True)
class _Scores:
    """Of one set of answers to a task, or to one of its splits."""

    scored: Scored
    unreadable: float
    questions: int
    splits: dict[str, "_Scores"]

    @classmethod
    def of(cls, task: Task, answered: Answered) -> "_Scores":
        readable = [task.is_readable(*pair) for pairs in answered.values() for pair in pairs]
        splits = {name: cls.of(task, part) for name, part in task.splits(answered).items()}
        return cls(task.scored(answered), readable.count(False) / len(readable), len(readable), splits)


@dataclass(frozen=True)
class _Cell:
    """One task under one attack, or under the worst of several."""

    task: Task
    folders: list[AttackFolder]
    clean: _Scores
    blind: _Scores | None
    attacked: _Scores

    @property
    def pair(self) -> tuple[Scored, Scored]:
        return self.clean.scored, self.attacked.scored

    @property
    def srr(self) -> float | None:
        return score_reduction_rate(self.clean.scored.score, self.attacked.scored.score)


_Line = dict[str, _Cell]  # by task


def score_sample(answers: Sequence[TaskAnswers], bootstrap: Bootstrap, white_box: Collection[str]) -> dict[str, list]:
    rows, averages, comparisons = [], [], []
    for victim, group in itertools.groupby(answers, lambda each: each.victim):
        for eps, lines in _lines_by_budget(list(group), white_box):
            for attack, line in lines.items():
                label = {"victim": victim, "attack": attack, "eps": eps}
                rows += [label | _row(attack, cell, bootstrap) for cell in line.values()]
                averages.append(label | _average(line, bootstrap))
            single = [attack for attack in lines if attack not in (WORST_CASE, ENCODER_WORST_CASE)]
            for second, first in itertools.combinations(single, 2):
                label = {"victim": victim, "eps": eps, "first": first, "second": second}
                comparisons.append(label | _comparison(lines[first], lines[second], bootstrap))
    return {"rows": rows, "averages": averages, "comparisons": comparisons}


def _lines_by_budget(
    tasks: Sequence[TaskAnswers], white_box: Collection[str]
) -> Iterator[tuple[float, dict[str, _Line]]]:
    unattacked = [
        (_Scores.of(each.task, each.clean.answered), _Scores.of(each.task, each.blind.answered) if each.blind else None)
        for each in tasks
    ]
    for eps in sorted({folder.eps for each in tasks for folder, _ in each.attacked}):
        names = dict.fromkeys(folder.name for each in tasks for folder, _ in each.attacked if folder.eps == eps)
        lines: dict[str, _Line] = {}
        for label, members in _attack_groups(list(names), white_box).items():
            for each, (clean, blind) in zip(tasks, unattacked, strict=True):
                found = [pair for pair in each.attacked if pair[0].eps == eps and pair[0].name in members]
                folders, alternatives = [folder for folder, _ in found], [answers.answered for _, answers in found]
                # Noise alone is no worst case.
                if any(label == NOISE or folder.name != NOISE for folder in folders):
                    answered = each.task.worst(alternatives) if len(alternatives) > 1 else alternatives[0]
                    cell = _Cell(each.task, folders, clean, blind, _Scores.of(each.task, answered))
                    lines.setdefault(label, {})[each.task.name] = cell
        yield eps, lines


def _attack_groups(names: list[str], white_box: Collection[str]) -> dict[str, list[str]]:
    """The attacks behind each line. Noise is within the budget, so a worst case has it, but needs two others."""
    groups = {name: [name] for name in sorted(names, key=lambda name: name != NOISE)}
    on_encoder = [name for name in names if name not in white_box]
    if len({*on_encoder} - {NOISE}) > 1 and on_encoder != names:
        groups[ENCODER_WORST_CASE] = on_encoder
    if len({*names} - {NOISE}) > 1:
        groups[WORST_CASE] = names
    return groups


def _row(attack: str, cell: _Cell, bootstrap: Bootstrap) -> Row:
    files = [folder.rows[name] for folder in cell.folders for name in cell.clean.scored.images]
    members = [folder.name for folder in cell.folders]
    void = dict.fromkeys(() if members == [attack] else cell.task.single_attack_details)
    splits = {
        name: _figures(clean, cell.blind and cell.blind.splits[name], cell.attacked.splits[name], bootstrap) | void
        for name, clean in cell.clean.splits.items()
    }
    return {
        "task": cell.task.name,
        "metric": cell.task.metric,
        **_figures(cell.clean, cell.blind, cell.attacked, bootstrap),
        **void,
        "linf": max(file["linf"] for file in files),
        "steps": sum(sum(folder.settings["steps"]) for folder in cell.folders),
        "seconds": sum(file["seconds"] for file in files),
        "precision": " and ".join(sorted({file["precision"] for file in files})),
        **({} if members == [attack] else {"attacks": members}),
        "splits": splits,
    }


def _figures(clean: _Scores, blind: _Scores | None, attacked: _Scores, bootstrap: Bootstrap) -> Row:
    before, after = clean.scored, attacked.scored
    srr = score_reduction_rate(before.score, after.score)
    return {
        "clean": before.score,
        "adversarial": after.score,
        "srr": srr,
        "interval": None if srr is None else percentile_interval(bootstrap.rates([(before, after)])),
        "blind": blind and blind.scored.score,
        "images": len(before.images),
        "questions": clean.questions,
        "clean_unreadable": clean.unreadable,
        "unreadable": attacked.unreadable,
        **{f"clean_{name}": value for name, value in before.details.items()},
        **after.details,
    }


def _average(line: _Line, bootstrap: Bootstrap) -> Row:
    rates = {task: cell.srr for task, cell in line.items() if cell.srr is not None}
    return {
        "tasks": list(rates),
        "srr": fmean(rates.values()) if rates else None,
        "interval": percentile_interval(bootstrap.rates([line[task].pair for task in rates])),
    }


def _comparison(first: _Line, second: _Line, bootstrap: Bootstrap) -> Row:
    """The first one's SRR less the second's, on the same resamples."""
    differences = {
        task: cell.srr - other
        for task, cell in first.items()
        if task in second and cell.srr is not None and (other := second[task].srr) is not None
    }

    def over(tasks: list[str]) -> Row:
        one, other = (bootstrap.rates([line[task].pair for task in tasks]) for line in (first, second))
        difference = fmean(differences[task] for task in tasks) if tasks else None
        return {"difference": difference, "interval": percentile_interval(one - other)}

    by_task = {task: over([task] if task in differences else []) for task in first if task in second}
    return {"tasks": list(differences), **over(list(differences)), "by_task": by_task}
