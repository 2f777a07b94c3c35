"""Storing an attack that makes one image for each question."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any

from ..images import nearest_levels, to_tensor
from ..runs.attack_batches import Attacked, Job
from ..runs.filling import Order
from .auto import Trial
from .respondent import Request, Respondent, requests_for
from .schedule import Step
from .store import QuestionSet
from .tasks import Detection, Question, Task
from .victims.box_scales import seen_size


def attack_questions(attack: Any, respondent: Respondent, jobs: Iterable[Job]) -> Iterator[Attacked]:
    under_way: dict[str, Job] = {}

    def trials() -> Iterator[Trial]:
        for job in jobs:
            under_way[job.name] = job
            task, question, judge = job.label
            if isinstance(task, Detection):
                judge = partial(
                    _judge_boxes, task, judge, respondent.entry.box_scale, seen_size(respondent.victim, job.image)
                )
            yield Trial(job.name, job.image, task, question, judge)

    with closing(attack.attack_questions(trials())) as outcomes:
        for outcome in outcomes:
            job = under_way.pop(outcome.trial.name)
            linf = int((outcome.levels.short() - nearest_levels(to_tensor(job.image))).abs().max())
            entry = _entry(job.label[1].prompt, linf, outcome.stage, outcome.precision)
            entry |= {"seconds": outcome.seconds, "gradients": outcome.gradients, "signs": list(outcome.signs)}
            yield Attacked(job, outcome.levels, entry, {})


def _judge_boxes(task: Task, judge: Any, scale: str, seen: tuple[int, int], question: Question, answer: str) -> float:
    return judge(question, task.on_common_scale(question, answer, scale, seen))


def take_over_broken(
    step: Step, task: Task, questions: QuestionSet, orders: Sequence[Order], finished: Sequence[Step]
) -> None:
    """A question that is wrong on the clean image, or on a stored one within the budget, gets a link to that image."""
    assert step.condition and step.condition.victim
    respondent, folder = step.condition.victim, step.folder
    store, draws = respondent.store, respondent.entry.choosing_draws or [0]
    candidates: list[tuple[str, Sequence[Any]]] = [("clean", store.clean_images(questions))]
    for each in finished:
        if each.folder.eps <= folder.eps and task.name in each.labels:
            candidates.append(
                (each.folder.dataset.root.name, store.attacked_images(questions, each.folder, each.goals(task.name)))
            )
    waiting = {
        place: each
        for place, each in enumerate(orders)
        if not folder.dataset.is_done(each.name, each.inputs, each.path)
    }
    for origin, images in candidates if waiting else ():
        requests = requests_for(task, questions, images, draws)
        for place, image in ((place, image) for place, image in enumerate(images) if image):
            own = [next(requests) for _ in draws]
            path = store.root / image.file
            if (order := waiting.get(place)) and _is_broken(respondent, own, order.label[2]):
                if image.attacked and store.digests.of(path) != image.key:
                    continue
                linf = round(255 * image.attacked.linf) if image.attacked else 0
                entry = _entry(own[0].question.prompt, linf, origin, folder.settings["precision"]) | order.inputs
                folder.dataset.add(order.name, order.path, path, entry, {})
                del waiting[place]


def _is_broken(respondent: Respondent, requests: Sequence[Request], judge: Any) -> bool:
    if not all(map(respondent.stored, requests)):
        return False
    return fmean(judge(each.question, respondent.text(each)) for each in requests) <= requests[0].task.broken_at


def _entry(prompt: str, linf: int, stage: str, precision: str) -> dict[str, Any]:
    measured = {"linf": linf / 255, "linf_levels": linf, "seconds": 0.0, "gradients": 0, "precision": precision}
    return {"prompt": prompt[:200], "stage": stage, **measured}
