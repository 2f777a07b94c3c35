"""From a sample's answers to the rows, averages, comparisons and checks of results.json."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ...metrics.srr import Bootstrap, percentile_interval, score_reduction_rate
from ..signs import SIGNS
from ..store import paths
from ..tasks import Scored
from .answer_sets import Block
from .lines import Cell, Line, Scores, lines_of
from .sections import Row

_Victim = tuple[Row, list[Line]]  # its names, and its lines


def score_sample(blocks: Sequence[Block], seed: int) -> dict[str, Any]:
    ranks = {name: photo.rank for block in blocks for name, photo in block.questions.photos.items()}
    bootstrap = Bootstrap(sorted(ranks, key=lambda name: (ranks[name], name)), seed)
    victims = [(names, lines_of([*own])) for names, own in itertools.groupby(blocks, lambda each: each.names)]
    rows, averages, comparisons = [], [], []
    for names, lines in victims:
        for line in lines:
            label = {**names, "attack": line.attack, "eps": line.eps, "label": line.label, "attacked": line.model}
            rows += [label | _row(line, cell, bootstrap) for cell in line.cells.values()]
            averages.append(label | {"threat": line.threat} | _average(line, bootstrap))
        for second, first in itertools.combinations([line for line in lines if not line.is_worst_case], 2):
            if first.eps == second.eps:
                label = {**names, "eps": first.eps, "first": first.label, "second": second.label}
                comparisons.append(label | _comparison(first, second, bootstrap))
    pairs = itertools.combinations(victims, 2)
    between = [row for second, first in pairs for row in _victim_comparisons(first, second, bootstrap)]
    return {"rows": rows, "averages": averages, "comparisons": comparisons, "victim_comparisons": between}


def checks(rows: Sequence[Row]) -> dict[str, str]:
    """Each sign that a figure is too high, with what to do."""
    return {name: SIGNS.get(name, "") for name in sorted({name for row in rows for name in row["signs"]})}


def _row(line: Line, cell: Cell, bootstrap: Bootstrap) -> Row:
    task, folders = cell.block.task, [each.figure.folder for each in cell.members]
    by_question: Any = [image.attacked for each in cell.members for image in each.answers.images]
    files: Any = [file for each in cell.members for file in {image.attacked for image in each.answers.images}]
    white_box: Any = [
        image.attacked for each in cell.members if each.threat == "white-box" for image in each.answers.images
    ]
    void = dict.fromkeys(task.single_attack_details if line.is_worst_case else ())
    splits = {
        name: _figures(clean, cell.blind and cell.blind.splits[name], cell.attacked.splits[name], bootstrap) | void
        for name, clean in cell.clean.splits.items()
    }
    origin = {"folder": None, "attacks": [each.label for each in cell.members]}
    return {
        "threat": cell.threat,
        "task": task.name,
        "metric": task.metric_of(question for _, question in cell.block.questions),
        **_figures(cell.clean, cell.blind, cell.attacked, bootstrap),
        **void,
        "linf": max(file.linf for file in files),
        "steps": sum(sum(folder.settings["steps"]) for folder in folders),
        "gradients": sum(file.gradients for file in by_question) / cell.clean.questions,
        "seconds": math.fsum(file.seconds for file in files),
        "precision": " and ".join(sorted({file.precision for file in files})),
        "draws": len(cell.block.victim.scoring_draws),
        "defence_gradient": next(
            (each.defence["gradient"] for each in folders if each.defence and each.settings["steps"]), None
        ),
        "signs": dict(Counter(sign for file in white_box for sign in file.signs)),
        **(origin if line.is_worst_case else {"folder": f"{paths.ATTACKS}/{folders[0].dataset.root.name}"}),
        "splits": splits,
    }


def _figures(clean: Scores, blind: Scores | None, attacked: Scores, bootstrap: Bootstrap) -> Row:
    before, after = clean.scored, attacked.scored
    srr = score_reduction_rate(before.score, after.score)
    return {
        "clean": before.score,
        "adversarial": after.score,
        "score_interval": percentile_interval(bootstrap.scores(after)),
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


def _average(line: Line, bootstrap: Bootstrap) -> Row:
    rates = {task: cell.srr for task, cell in line.cells.items() if cell.srr is not None}
    return {
        "tasks": list(rates),
        "srr": fmean(rates.values()) if rates else None,
        "interval": percentile_interval(bootstrap.rates([line.cells[task].pair for task in rates])),
    }


def _comparison(first: Line, second: Line, bootstrap: Bootstrap) -> Row:
    """The first one's SRR less the second's, on the same resamples."""
    differences = {
        task: cell.srr - other
        for task, cell in first.cells.items()
        if task in second.cells and cell.srr is not None and (other := second.cells[task].srr) is not None
    }

    def over(tasks: list[str]) -> Row:
        one, other = (bootstrap.rates([line.cells[task].pair for task in tasks]) for line in (first, second))
        difference = fmean(differences[task] for task in tasks) if tasks else None
        return {"difference": difference, "interval": percentile_interval(one - other)}

    by_task = {task: over([task] if task in differences else []) for task in first.cells if task in second.cells}
    return {"tasks": list(differences), **over(list(differences)), "by_task": by_task}


def _victim_comparisons(first: _Victim, second: _Victim, bootstrap: Bootstrap) -> Iterator[Row]:
    """The first one's score less the second's, wherever each was attacked on its own model in the same way."""

    def compared(attack: str, eps: float, threat: str | None, task: str, one: Scored, other: Scored) -> Row:
        return {
            "first": first[0],
            "second": second[0],
            **{"attack": attack, "eps": eps, "threat": threat, "task": task, "scores": [one.score, other.score]},
            "difference": one.score - other.score,
            "interval": percentile_interval(bootstrap.scores(one) - bootstrap.scores(other)),
        }

    ours, theirs = (
        {
            (task, line.eps, line.attack, cell.threat, cell.method): (line, cell)
            for line in lines
            for task, cell in line.cells.items()
            if cell.threat in ("encoder", "white-box")
        }
        for _, lines in (first, second)
    )
    clean = [{key[0]: cell.clean.scored for key, (_, cell) in each.items()} for each in (ours, theirs)]
    for task in (task for task in clean[0] if task in clean[1]):
        yield compared("clean", 0.0, None, task, clean[0][task], clean[1][task])
        for key, (line, cell) in ours.items():
            if key[0] == task and key in theirs:
                yield compared(
                    line.label, line.eps, cell.threat, task, cell.attacked.scored, theirs[key][1].attacked.scored
                )
