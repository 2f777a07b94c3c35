"""One command's work in a locked folder. Every process of a torchrun makes the same calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..checks import whole_levels
from ..encoders import Encoder
from ..encoders.families.custom import CustomTower
from ..files import name_hash
from ..goals import Goal
from ..migrations.continuing import take_over_answers, upgrade_attack_folders
from ..runs import shards
from ..runs.attack_batches import CleanTokens, attack_images
from ..runs.attack_run import encoder_settings, folder_settings
from ..runs.figures import draw_all
from ..runs.filling import Order, fill
from ..runs.folder import Settings, versions
from ..runs.own_code import behaviour_digest
from . import vetting
from .asking import ask
from .by_question import attack_questions, take_over_broken
from .candidates import Candidates, Drawn, History
from .conditions import Condition, Conditions
from .labels import Labels, caption_labels
from .respondent import Request, Respondent, requests_for
from .schedule import Schedule, Step, enter
from .store import AttackFolder, Run, Store, encoder_key
from .tasks import Captions, Question, Task, restore_task
from .tasks.captions import PROMPT
from .victims import Victim
from .victims.identity import model_digest, runs_own_code


@dataclass
class Command:
    store: Store
    encoder: Encoder
    model_name: str
    candidates: Candidates
    conditions: Conditions
    protocol: Settings
    apgd_task: str | None
    answer_batch_size: int | None
    drawn: Drawn = field(default_factory=Drawn, init=False)

    @property
    def tasks(self) -> Sequence[Task]:
        return self.candidates.tasks

    def run(self, victims: Mapping[str, Victim], box_scale: str | None, figures: bool) -> None:
        """Every refusal comes before the first attack, and not hours into the run."""
        self._check_apgd_task()
        settings = self._encoder_settings()
        self.drawn = shards.on_leader(lambda: self._open_and_draw(settings))
        probes = [next(self._clean_requests(task, [0])) for task in self.tasks]
        keep_size = self.protocol["keep_size"]
        respondents = [
            Respondent(name, victim, self.encoder, keep_size, self.store, probes, box_scale)
            for name, victim in victims.items()
        ]
        conditions = self.conditions.against(respondents)
        for victim in dict.fromkeys(each.victim for each in conditions if each.victim and each.goal.is_white_box):
            victim.victim.check_white_box(victim.open(probes[0]), probes[0].question)
        for respondent in respondents:
            self._ask_unattacked(respondent)
        steps = self._plan(conditions, respondents, settings)
        shards.say(f"Budgets: {', '.join(f'{whole_levels(each)}/255' for each in self.conditions.budgets)}.")
        kept = CleanTokens()
        for done, step in enumerate(steps):
            if step.condition:
                self._attack(step, steps[:done], kept, figures)
            for respondent in step.respondents[:: 1 if done % 2 else -1]:  # the last to answer is still on the device
                ask(respondent, self._attacked_requests(step, respondent), self.answer_batch_size)

    def _check_apgd_task(self) -> None:
        names = [task.name for task in self.tasks]
        if self.apgd_task and Goal.QUESTIONS not in self.conditions.goals.values():
            raise ValueError("apgd_task has no effect without the attack apgd.")
        if self.apgd_task not in (None, *names):
            raise ValueError(
                f"apgd is to attack the {self.apgd_task} task, which is not among those given: {', '.join(names)}."
            )

    def _encoder_settings(self) -> Settings:
        encoder = self.encoder
        settings = encoder_settings(encoder, self.protocol["keep_size"], self.protocol["max_side"])
        is_wrapped = encoder.tower.owner is not encoder.model
        if is_wrapped or isinstance(encoder.tower, CustomTower) or runs_own_code(*encoder.tower.vision_modules()):
            around = model_digest(encoder.model) if is_wrapped else None
            settings["exact_weights"] = name_hash(settings["exact_weights"], around, behaviour_digest(encoder))
        return settings

    def _open_and_draw(self, settings: Settings) -> Drawn:
        self.store.claim()
        upgrade_attack_folders(self.store, settings, self.encoder)
        sizing = {name: self.protocol[name] for name in ("keep_size", "max_side")}
        own = {key for key, each in self.store.folders.items() if each.encoder == encoder_key(settings)}
        history = History()
        for run in self.store.runs():
            history.guidance.update(run.guidance)
            is_alike = sizing.items() <= run.protocol.items() and any(each.folder in own for each in run.scorings)
            for questions in filter(None, (self.store.question_set(task.questions) for task in run.tasks.values())):
                questions.scorer(self.tasks)  # refuses a stored task that cannot be scored
                photos = {photo.source: photo for photo in questions.photos.values() if is_alike}
                history.photos |= photos
                history.screened.update(photos if set(self.conditions.prototypes) <= set(run.prototypes) else ())
        return self.candidates.draw(self.encoder, [*self.conditions.prototypes.values()], history, **sizing)

    def _clean_requests(self, task: Task, draws: Sequence[int]) -> Iterator[Request]:
        questions = self.drawn.questions[task.name]
        return requests_for(task, questions, self.store.clean_images(questions), draws)

    def _ask_unattacked(self, respondent: Respondent) -> None:
        shards.on_leader(partial(self._check_unchanged, respondent))
        respondent.log.refresh()
        is_new = shards.on_leader(lambda: not len(respondent.log))
        clean = (each for task in self.tasks for each in self._clean_requests(task, respondent.draws))
        ask(respondent, clean, self.answer_batch_size)
        if fault := vetting.uselessness(respondent, [list(self._clean_requests(task, [0])) for task in self.tasks]):
            if is_new and respondent.victim.may_change_unseen():  # or the mended one is refused for answering otherwise
                shards.on_leader(respondent.log.delete)
            raise ValueError(fault)
        blind = (
            each._replace(image=self.store.clean(self.drawn.tasks[task.name].grey or ""), photo="")
            for task in self.tasks
            for each in self._clean_requests(task, respondent.entry.scoring_draws)
        )
        ask(respondent, blind, self.answer_batch_size)

    def _check_unchanged(self, respondent: Respondent) -> None:
        change_under = partial(
            vetting.change_since_stored, respondent, now=[*self.drawn.questions.values()], tasks=self.tasks
        )
        if respondent.victim.may_change_unseen() and (change := change_under(respondent.entry.key)):
            raise ValueError(f"{change} Give it a new name, or delete {respondent.log.folder} to ask everything again.")
        take_over_answers(respondent, change_under)

    def _plan(
        self, conditions: Sequence[Condition], respondents: Sequence[Respondent], settings: Settings
    ) -> list[Step]:
        """Start the attack folders and append the run. An attack by question comes last, as it skips what is broken."""
        needs_captions = Goal.CAPTION in self.conditions.goals.values()
        captions = self._clean_captions(respondents[0]) if needs_captions else None
        ids = shards.on_leader(lambda: [self._folder(each, settings).id for each in conditions])
        self.store.forget_folders()
        schedule = Schedule(self.store, self.tasks, self.drawn, self.candidates.matched, respondents, captions)
        own = [schedule.own_step(each, self.store.folders[key]) for each, key in zip(conditions, ids, strict=True)]
        steps = [*own, *schedule.earlier_steps(own, self.protocol)]
        run = Run(
            self.model_name,
            self.encoder.tower.reads_projector,
            self.protocol,
            self.candidates.limit,
            self.drawn.tasks,
            {each.name: each.entry for each in respondents},
            sorted(self.drawn.guidance),
            sorted(self.drawn.unreadable),
            versions(),
            self.conditions.names,
            sorted(self.conditions.prototypes),
        )
        enter(run, steps)
        shards.gather(None)  # every process has read the earlier runs
        shards.on_leader(lambda: self.store.add_run(run))
        return sorted(steps, key=lambda step: bool(step.condition) and step.folder.goal is Goal.EACH_QUESTION)

    def _folder(self, condition: Condition, of_encoder: Settings) -> AttackFolder:
        attack, victim = condition.attack, condition.victim.entry.key if condition.victim else None
        task = (self.apgd_task or self.tasks[0].name) if condition.goal is Goal.QUESTIONS else None
        settings = folder_settings(attack, self.encoder, of_encoder)
        return self.store.folder_for(condition.name, condition.goal, settings, victim, task, self.model_name)

    def _clean_captions(self, respondent: Respondent) -> Labels:
        task: Any = restore_task(Captions.name)
        requests = {
            name: Request(
                task,
                task.max_new_tokens,
                Question(name, PROMPT, (), bare=""),
                self.store.clean(photo.pixels),
                photo.source,
            )
            for name, photo in self.drawn.photos.items()
        }
        shards.say(f"The attack uses the clean captions of {respondent.name}.")
        ask(respondent, requests.values(), self.answer_batch_size)
        return caption_labels({name: respondent.text(request) for name, request in requests.items()})

    def _attack(self, step: Step, finished: Sequence[Step], kept: CleanTokens, figures: bool) -> None:
        assert step.condition is not None
        folder, attack = step.folder, step.condition.attack
        by_task = {task: list(self._orders(step, task.name)) for task in self.tasks if task.name in step.labels}
        stream: Any = partial(attack_images, attack, keep_size=self.protocol["keep_size"], kept=kept)
        if folder.goal is Goal.EACH_QUESTION:
            assert step.condition.victim is not None
            stream = partial(attack_questions, attack, step.condition.victim)
            for task, own in by_task.items():
                shards.on_leader(partial(take_over_broken, step, task, self.drawn.questions[task.name], own, finished))
        orders = {order.name: order for own in by_task.values() for order in own}
        if failed := fill(folder.dataset, [*orders.values()], stream, f"{folder.name} {whole_levels(folder.eps)}/255"):
            raise OSError(f"{failed[0]} became unreadable during the run; run the command again.")
        folder.forget_files()
        if figures:
            draw_all(folder.dataset, sorted(orders), self.encoder)

    def _orders(self, step: Step, task: str) -> Iterator[Order]:
        labels = step.labels[task]
        for name, photo in self.drawn.questions[task].photos.items():
            path = self.store.root / self.store.clean(photo.pixels).file
            goals = zip(labels.goals.digests[name], labels.values[name], strict=True) if labels else [(None, None)]
            for digest, label in goals:
                inputs = {"source": name, "source_sha256": photo.source, **({"label_sha256": digest} if digest else {})}
                yield Order(
                    step.folder.name_for(name, photo.source, digest), path, self.drawn.sizes[name], inputs, label
                )

    def _attacked_requests(self, step: Step, respondent: Respondent) -> Iterator[Request]:
        for task in (each for each in self.tasks if each.name in step.labels):
            questions = self.drawn.questions[task.name]
            images = self.store.attacked_images(questions, step.folder, step.goals(task.name))
            yield from requests_for(task, questions, images, respondent.draws)
