"""Choosing the images to evaluate."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ..encoders import Encoder
from ..files import name_hash
from ..images import ImageError, content_hash, open_image
from .tasks import Question


@dataclass
class Sample:
    questions: list[dict[str, list[Question]]] = field(default_factory=list)  # for each task, by image
    guidance: list[str] = field(default_factory=list)  # left out, since the prototypes have seen them
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return sorted({name for questions in self.questions for name in questions})


def draw_sample(
    images: Path,
    matched: Sequence[dict[str, list[Question]]],
    encoder: Encoder,
    guidance_hashes: Collection[str | None],
    limit: int | None,
    seed: int,
) -> Sample:
    """Each task takes its first `limit` images in one seeded order.

    So tasks share images where they can, and a larger limit or another task keeps the earlier ones.
    """
    sample = Sample()

    @cache
    def usable(name: str) -> bool:
        try:
            image = open_image(images / name)
        except ImageError as error:
            sample.unreadable[name] = str(error)
            return False
        if guidance_hashes and any(content_hash(i) in guidance_hashes for i in (image, encoder.frame(image))):
            sample.guidance.append(name)
            return False
        return True

    for questions in matched:
        shuffled = sorted(questions, key=lambda name: name_hash(seed, name))
        chosen = sorted(itertools.islice(filter(usable, shuffled), limit))
        if not chosen:
            raise ValueError(
                f"No image is left to evaluate: {len(sample.guidance)} were guidance images and "
                f"{len(sample.unreadable)} cannot be read. Build the prototypes from other images."
            )
        sample.questions.append({name: questions[name] for name in chosen})
    return sample
