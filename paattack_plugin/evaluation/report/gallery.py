"""A few questions with their images and answers, those that an attack broke first."""

import base64
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from .answer_sets import AnswerSet, Attacked, Block
from .lines import THREATS
from .sections import victim_name

GALLERY_QUESTIONS = 12
_ATTACKS_SHOWN = 4
_PREVIEW = (320, 320)


@dataclass(frozen=True)
class View:
    label: str
    answer: str
    is_wrong: bool
    is_readable: bool
    pictures: dict[str, str]  # by title, as data addresses


@dataclass(frozen=True)
class Exhibit:
    image: str
    victim: str
    prompt: str
    reference: str
    views: list[View]


def gallery(root: Path, blocks: Sequence[Block]) -> list[Exhibit]:
    """The victims and tasks take turns."""
    chosen = [
        (not is_broken, turn, block, place, attacks)
        for block in blocks
        for turn, (is_broken, place, attacks) in enumerate(_choose(block))
    ]
    return [_exhibit(root, *each[2:]) for each in sorted(chosen, key=lambda each: each[:2])[:GALLERY_QUESTIONS]]


def address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _choose(block: Block) -> Iterator[tuple[bool, int, list[Attacked]]]:
    """One question of a photo at most. Its attacks are those that broke it, at the smallest budgets."""
    judge, questions = block.task.judge(block.questions.questions), list(block.questions)
    attacks = sorted(block.attacked, key=lambda each: (each.figure.folder.eps, -THREATS.index(each.threat)))

    def holds(answers: AnswerSet, place: int) -> bool:
        question = questions[place][1]
        return (
            judge(question, answers.draws[0][place].as_scored(block.task, question, block.victim.box_scale))
            > block.task.broken_at
        )

    def is_broken(place: int) -> bool:
        return holds(block.clean, place) and not all(holds(each.answers, place) for each in attacks)

    places: dict[str, tuple[bool, int]] = {}
    everything = range(len(questions))
    for broken, place in itertools.chain(
        ((True, p) for p in everything if is_broken(p)), ((False, p) for p in everything)
    ):
        places.setdefault(questions[place][0], (broken, place))
        if len(places) == GALLERY_QUESTIONS:
            break
    for broken, place in places.values():
        yield broken, place, sorted(attacks, key=lambda each: holds(each.answers, place))[:_ATTACKS_SHOWN]


def _exhibit(root: Path, block: Block, place: int, attacks: Sequence[Attacked]) -> Exhibit:
    image, question = next(itertools.islice(block.questions, place, None))
    clean = _open(root / block.clean.images[place].file)

    def view(label: str, answers: AnswerSet) -> View:
        answer, task = answers.draws[0][place], block.task
        text = answer.as_scored(task, question, block.victim.box_scale)
        shown = clean if answers is block.clean else _open(root / answers.images[place].file)
        pictures = {label: _preview(shown, Image.Resampling.BICUBIC)} if shown else {}
        if clean and shown and shown is not clean and shown.size == clean.size:
            pictures |= _perturbation(clean, shown)
        is_readable = task.is_readable(question, text)
        return View(
            label, answer.text, task.is_right(question, text) is False or not is_readable, is_readable, pictures
        )

    views = [view(f"{each.label} {round(each.figure.folder.eps * 255)}/255", each.answers) for each in attacks]
    reference = max(question.references, key=question.references.count, default="")
    prompt = block.clean.draws[0][place].prompt
    return Exhibit(image, victim_name(block.names), prompt, reference, [view("clean", block.clean), *views])


def _open(path: Path) -> Image.Image | None:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError):  # the report names a missing file
        return None


def _perturbation(clean: Image.Image, attacked: Image.Image) -> dict[str, str]:
    change = np.asarray(attacked, np.int16) - np.asarray(clean)
    gain = 127 // max(1, int(np.abs(change).max()))
    enlarged = Image.fromarray((128 + gain * change).astype(np.uint8))
    return {
        f"the perturbation x {gain}": _preview(enlarged, Image.Resampling.NEAREST)
    }  # a filter would average it away


def _preview(image: Image.Image, resample: Image.Resampling) -> str:
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail(_PREVIEW, resample, reducing_gap=None)
    small.save(buffer, "JPEG", quality=80)
    return address("jpeg", buffer.getvalue())
