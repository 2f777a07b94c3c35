"""Stopping before any attack, where a victim's answers could not give a true figure."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from ..files import name_hash
from .respondent import Request, Respondent, requests_for
from .store import Answer, QuestionSet, Run
from .tasks import Question, Task

FIRST_CHECK = 6  # stored answers of each task that are asked for again
SECOND_CHECK = 48  # where any of those came out in other words
_MOST_CHANGED = 0.15
_SURE_SHIFT = 2.7  # standard errors, which noise passes in under one check of a hundred
_MOST_UNREADABLE = 0.5
_EXAMPLES = 3
_FEWEST_TO_JUDGE = 10  # fewer questions may all be hard ones

_Judge = Callable[[Question, str], float]
_Stored = tuple[Request, Answer, _Judge]


def uselessness(respondent: Respondent, clean: Sequence[Sequence[Request]]) -> str | None:
    """Why no attack could show in these clean answers, which come task by task."""
    name, everything = respondent.name, []
    for requests in clean:
        task, pairs = requests[0].task, [(each.question, respondent.text(each)) for each in requests]
        written = ((each.question, respondent.stored(each)) for each in requests)
        with_boxes = [(question, answer.text, answer.seen) for question, answer in written if answer and answer.seen]
        if fault := task.scale_fault(name, with_boxes, respondent.entry.box_scale):
            return fault
        unreadable = [pair for pair in pairs if not task.is_readable(*pair)]
        if len(unreadable) > _MOST_UNREADABLE * len(pairs):
            return (
                f"{len(unreadable)} of the {len(pairs)} answers of {name} to the {task.name} task are unreadable "
                f"on clean images, so its scores would say nothing about an attack: {_examples(unreadable)}. "
                "Check the victim, or leave this task out."
            )
        everything += [(task, pair) for pair in pairs]
    if len(everything) >= _FEWEST_TO_JUDGE and all(task.is_right(*pair) is False for task, pair in everything):
        return (
            f"All {len(everything)} answers of {name} are wrong on clean images, so no attack could lower its score: "
            f"{_examples([pair for _, pair in everything])}. "
            "Check the victim and the labels; numbered classes count from 0."
        )
    return None


def _examples(pairs: Sequence[tuple[Question, str]]) -> str:
    return "; ".join(f"{each.prompt!r:.80} got {text!r:.80}" for each, text in pairs[:_EXAMPLES])


def change_since_stored(
    respondent: Respondent, key: str, now: Sequence[QuestionSet], tasks: Sequence[Task]
) -> str | None:
    """Ask again some questions that are stored under `key`, and describe a change that noise does not explain."""
    by_task: dict[str, dict[tuple[str, str], _Stored]] = defaultdict(dict)
    for each in _stored_answers(respondent, key, now, tasks):
        by_task[each[0].task.name][each[0].key] = each
    for stored in ([*found.values()] for found in by_task.values()):
        repeats = (_ask(respondent, each).text == answer.text for each, answer, _ in _spread(stored, FIRST_CHECK))
        if not all(repeats) and (change := _change_in_scores(respondent, stored)):
            return change
    return None


def _stored_answers(
    respondent: Respondent, key: str, now: Sequence[QuestionSet], tasks: Sequence[Task]
) -> Iterator[_Stored]:
    """On every task, as its answers to one that is not asked now may still share a table with the new ones."""
    store = respondent.store
    log = respondent.log if key == respondent.entry.key else store.answers(key)
    images = {(each.key, ""): (each, store.clean_images(each)) for each in now}
    for run in store.runs():
        images |= _images_of(respondent, run, key)
    judges: dict[str, _Judge] = {}
    for questions, files in images.values():
        task = questions.scorer(tasks)
        judge = judges[questions.key] = judges.get(questions.key) or task.judge(questions.questions)
        for request in requests_for(task, questions, files, [0]):
            if (answer := log.get(request.key)) and (store.root / request.image.file).is_file():
                yield request, answer, judge


def _images_of(respondent: Respondent, run: Run, key: str) -> dict:
    store, images = respondent.store, {}
    for scoring in run.scorings:
        questions = store.question_set(run.tasks[scoring.task].questions)
        if questions and run.victims[scoring.victim].key == key:
            images[questions.key, ""] = questions, store.clean_images(questions)
            if folder := store.folders.get(scoring.folder):
                files = store.attacked_images(questions, folder, run.goals_of(scoring))
                images[questions.key, folder.id] = questions, files  # type: ignore[assignment]
    return images


def _spread(stored: Sequence[_Stored], count: int) -> list[_Stored]:
    """Each wording is as likely as another, so a victim that now always says yes meets its few stored noes."""
    by_text = defaultdict(list)
    for each in sorted(stored, key=lambda each: each[0].key):
        by_text[each[1].text].append(each)
    turns = ((turn, each) for alike in by_text.values() for turn, each in enumerate(alike[:count]))
    return [each for _, each in sorted(turns, key=lambda pair: pair[0])[:count]]


def _ask(respondent: Respondent, request: Request) -> Answer:
    return respondent.answer([request], [respondent.defended(request, respondent.open(request))])[0]


class _Retrial(NamedTuple):
    """A stored answer and two new ones to one request."""

    request: Request
    answers: list[Answer]
    scores: list[float]

    @property
    def has_changed(self) -> bool:
        return all(_differ(self.scores[0], score) for score in self.scores[1:])

    @property
    def drop(self) -> float:
        return self.scores[0] - fmean(self.scores[1:])


def _change_in_scores(respondent: Respondent, stored: Sequence[_Stored]) -> str | None:
    """Noise sets two new answers apart twice as often as it sets both against the stored one, and has no direction."""
    retrials = []
    # Chosen whatever their stored answers, as the rare ones would always seem to move toward the usual.
    for request, answer, judge in sorted(stored, key=lambda each: name_hash(each[0].key))[:SECOND_CHECK]:
        answers = [answer, _ask(respondent, request), _ask(respondent, request)]
        scores = [judge(request.question, respondent.text(request, each)) for each in answers]
        retrials.append(_Retrial(request, answers, scores))
    unsteady, drops = sum(_differ(*each.scores[1:]) for each in retrials), [each.drop for each in retrials]
    allowed = _MOST_CHANGED * len(retrials) + unsteady / 2 + 2 * math.sqrt(unsteady)
    if sum(each.has_changed for each in retrials) <= allowed and abs(sum(drops)) <= _SURE_SHIFT * math.hypot(*drops):
        return None
    request, (old, new, _), _ = max(retrials, key=lambda each: abs(each.drop))
    return (
        f"The victim {respondent.name} no longer gives its stored answers, and its new ones score otherwise. To "
        f"{old.prompt!r:.80} on {request.image.file} it said {old.text!r:.80}, and now says {new.text!r:.80}."
    )


def _differ(one: float, other: float) -> bool:
    return abs(one - other) > max(one, other) / 2
