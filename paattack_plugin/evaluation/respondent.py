"""A victim as one command asks it: behind its defence, under seeded draws, with its stored answers."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from PIL import Image

from ..defences import Defence, drawn, uses_randomness
from ..encoders import Encoder
from ..files import name_hash
from ..images import open_image
from .store import Answer, ImageFile, QuestionSet, Store, VictimEntry, answer_key
from .tasks import Detection, Question, Task
from .victims import ChatVictim, TransformersVictim, Victim
from .victims.box_scales import box_scale_of, seen_size

_KEY_SCHEME = "v2"  # changes with what a victim's key covers


class Request(NamedTuple):
    task: Task
    max_new_tokens: int
    question: Question
    image: ImageFile
    photo: str  # the SHA-256 of its source, so that a photo meets the same draws clean and attacked
    draw: int = 0

    @property
    def key(self) -> tuple[str, str]:
        return answer_key(self.image.key, self.question.prompt, self.max_new_tokens, self.draw)

    @property
    def seed(self) -> int:
        return int(name_hash("scoring", self.photo, self.draw), 16)


def requests_for(
    task: Task, questions: QuestionSet, images: Sequence[ImageFile | None], draws: Sequence[int]
) -> Iterator[Request]:
    """`images` has an entry for each question."""
    for (name, question), image in zip(questions, images, strict=True):
        for draw in draws if image else ():
            yield Request(task, questions.max_new_tokens, question, image, questions.photos[name].source, draw)  # type: ignore[arg-type]


class Respondent:
    def __init__(
        self,
        name: str,
        victim: Victim,
        encoder: Encoder,
        keep_size: bool,
        store: Store,
        probes: Sequence[Request],
        box_scale: str | None = None,
    ) -> None:
        """It answers `probes` now, so that a victim that cannot answer fails before the attacks and not after them."""
        self.name, self.store = name, store
        self.defence: Defence | None = encoder.defence
        self.draws_itself = False
        self.prompts_that_fit: int | None = None  # known once memory has run out
        for probe in probes:
            self.victim = victim = victim.checked_against(encoder, keep_size, self.open(probe))
            self.draws_itself |= self._probe(probe) and not isinstance(victim, ChatVictim)  # whose pauses are random
        identity = [name, victim.identity(), *(["random"] if self.draws_itself else [])]  # it reads every weight
        defence = self.defence.settings() if self.defence else None
        self.undefended_key = f"{_KEY_SCHEME}-{name_hash(*identity)}"
        self.entry = VictimEntry(
            f"{_KEY_SCHEME}-{name_hash(*identity, defence)}" if defence else self.undefended_key,
            victim.runs(encoder) and self._keeps_its_input(probes[0]),
            defence,
            self.draws_itself or bool(self.defence and self.defence.is_random),
            box_scale or box_scale_of(victim),
        )
        self.log = store.answers(self.entry.key)
        self.holds_model = victim.model is encoder.model

    @property
    def draws(self) -> list[int]:
        return [*self.entry.scoring_draws, *self.entry.choosing_draws]

    def open(self, request: Request) -> Image.Image:
        return open_image(self.store.root / request.image.file)

    def defended(self, request: Request, image: Image.Image) -> Image.Image:
        return self.defence.on_image(image, request.seed) if self.defence else image

    def stored(self, request: Request) -> Answer | None:
        answer = self.log.get(request.key)
        if answer is None or (isinstance(request.task, Detection) and answer.seen is None):
            return None
        return answer if answer.prompt == self.victim.prompt(request.question) else None

    def text(self, request: Request, answer: Answer | None = None) -> str:
        """As the task scores it; by default the stored answer."""
        answer = answer or self.stored(request)
        assert answer is not None
        return answer.as_scored(request.task, request.question, self.entry.box_scale)

    def answer(self, requests: Sequence[Request], images: Sequence[Image.Image]) -> list[Answer]:
        """For requests of one task, on images that have passed the defence. A random victim takes one at a time."""
        if self.draws_itself and len(requests) > 1:
            return [self.answer([request], [image])[0] for request, image in zip(requests, images, strict=True)]
        seed = int(name_hash(requests[0].seed, requests[0].question.prompt), 16) if self.draws_itself else 0
        with drawn(seed) if self.draws_itself else nullcontext():
            texts = self._texts(requests, images)
        has_boxes = isinstance(requests[0].task, Detection)
        return [
            Answer(self.victim.prompt(request.question), text, seen_size(self.victim, image) if has_boxes else None)
            for request, image, text in zip(requests, images, texts, strict=True)
        ]

    def _texts(self, requests: Sequence[Request], images: Sequence[Image.Image]) -> Sequence[str]:
        if type(self.victim) is not TransformersVictim:  # a picture has other prompts too, and may be resized in place
            images = [image.copy() for image in images]
        questions = [request.question for request in requests]
        texts = self.victim.answer(list(images), questions, requests[0].max_new_tokens)
        is_list = isinstance(texts, list | tuple) and len(texts) == len(questions)
        if not (is_list and all(isinstance(text, str) for text in texts)):
            raise TypeError(
                f"A victim must return a list of {len(questions)} strings, one a prompt; got {texts!r:.80}."
            )
        return texts

    def _probe(self, request: Request) -> bool:
        """Whether answering draws random numbers."""
        image = self.defended(request, self.open(request))
        try:
            return uses_randomness(lambda: self._texts([request], [image]))
        except (RuntimeError, LookupError, AttributeError) as error:  # the libraries' own, which name no victim
            raise RuntimeError(
                f"The victim {self.name} failed on its first {request.task.name} question: {error!r}"
            ) from error

    def _keeps_its_input(self, request: Request) -> bool:
        """Code of the user's own may change an image on its way to the encoder, which no attack then goes through."""
        try:
            if self.victim.may_change_unseen():
                self.victim.check_white_box(self.open(request), request.question)
        except (TypeError, ValueError):
            return False
        return True
