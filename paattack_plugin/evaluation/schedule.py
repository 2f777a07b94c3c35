"""What one command attacks, and which victim answers which task on which images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..goals import Goal
from ..runs.folder import Settings
from ..runs.shards import say
from .candidates import Drawn
from .conditions import Condition
from .labels import Labels, photo_labels, question_labels
from .respondent import Respondent
from .store import Asked, AttackFolder, Goals, Run, Store
from .tasks import Task


@dataclass(frozen=True)
class Step:
    """One attack folder. Without a condition it is an earlier command's, and is only asked about."""

    folder: AttackFolder
    condition: Condition | None
    respondents: Sequence[Respondent]
    labels: dict[str, Labels | None]  # for each task that is scored on it

    def goals(self, task: str) -> Goals | None:
        labels = self.labels[task]
        return labels and labels.goals


@dataclass
class Schedule:
    store: Store
    tasks: Sequence[Task]
    drawn: Drawn
    matched: dict[str, Asked]  # by task: all the questions that have an image, drawn or not
    respondents: Sequence[Respondent]
    captions: Labels | None

    def own_step(self, condition: Condition, folder: AttackFolder) -> Step:
        labels = self._labels(folder)
        if folder.task:
            say(f"{folder.name} attacks the {folder.task} questions.")
            for task in self.drawn.questions.keys() - labels.keys():
                say(f"{folder.name} gets no {task} score: some of that task's images have no {folder.task} question.")
        return Step(folder, condition, [each for each in self.respondents if _answers_on(each, folder)], labels)

    def earlier_steps(self, own: Sequence[Step], protocol: Settings) -> Iterator[Step]:
        """The folders that attacked the same encoder, with this defence or with none, and that have these images."""
        noise = own[0].folder
        taken = {step.folder.id for step in own}
        remade = {(step.folder.name, step.folder.eps) for step in own if step.folder.goal is Goal.CAPTION}
        for folder, goals in self._earlier_folders(protocol):
            is_unaware = folder.defence is None and not folder.is_control
            fits = folder.encoder == noise.encoder and (is_unaware or folder.defence == noise.defence)
            if not fits or folder.id in taken or (folder.name, folder.eps) in remade:
                continue
            taken.add(folder.id)
            labels = dict.fromkeys(self.drawn.questions, Labels(goals, {}) if goals else None)
            if folder.goal is Goal.EACH_QUESTION or folder.task in labels:
                labels = self._labels(folder)
            complete = {
                task: each
                for task, each in labels.items()
                if all(self.store.attacked_images(self.drawn.questions[task], folder, each and each.goals))
            }
            yield Step(folder, None, [each for each in self.respondents if _answers_on(each, folder)], complete)

    def _earlier_folders(self, protocol: Settings) -> Iterator[tuple[AttackFolder, Goals | None]]:
        """With their latest goals, unless a later command has changed the questions behind those."""
        latest: dict[str | None, str | None] = {None: None}
        for run in (each for each in self.store.runs() if each.protocol == protocol):
            latest = {name: task.questions for name, task in run.tasks.items()} | latest  # type: ignore[assignment]
            for scoring in run.scorings:
                folder, goals = self.store.folders.get(scoring.folder), run.goals_of(scoring)
                is_current = goals is None or latest.get(goals.task, goals.questions) == goals.questions
                if folder and (is_current or (goals and goals.task in self.drawn.questions)):
                    yield folder, goals

    def _labels(self, folder: AttackFolder) -> dict[str, Labels | None]:
        questions = self.drawn.questions
        if folder.goal is Goal.EACH_QUESTION:
            return {task.name: question_labels(task, questions[task.name]) for task in self.tasks}
        if folder.goal is not Goal.QUESTIONS:
            return dict.fromkeys(questions, self.captions if folder.goal is Goal.CAPTION else None)
        task = next(each for each in self.tasks if each.name == folder.task)
        matched = self.matched[task.name]
        covered = [name for name, each in questions.items() if each.questions.keys() <= matched.keys()]
        asked = {image: matched[image] for name in covered for image in questions[name].questions}
        return dict.fromkeys(covered, photo_labels(task, questions[task.name], asked))


def _answers_on(respondent: Respondent, folder: AttackFolder) -> bool:
    """A victim that holds the attacked model is scored only on the white-box images that were made against it."""
    is_own = folder.victim in (respondent.entry.key, respondent.undefended_key)
    return is_own or not (respondent.holds_model and folder.goal.is_white_box)


def enter(run: Run, steps: Sequence[Step]) -> None:
    """In an order that does not depend on which steps were earlier ones, so that a repeated command adds no run."""
    for step in sorted(steps, key=lambda step: step.folder.id):
        for respondent in step.respondents:
            for task in step.labels:
                run.add(respondent.name, task, step.folder.id, step.goals(task))
