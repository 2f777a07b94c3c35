"""Putting this process's share of the questions to a victim, in the order that costs least."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from tqdm.auto import tqdm

from ..runs import shards
from .answers import AnswerStore
from .scoring import Condition, TaskQuestions, image_sets
from .victims import TransformersVictim, Victim
from .vision_cache import each_image_encoded_once


def ask_victim(
    name: str,
    victim: Victim,
    root: Path,
    conditions: Sequence[Condition],
    questions: TaskQuestions,
    batch_size: int,
) -> AnswerStore:
    """A few images go through all the tasks together, so that the vision tower sees each of them once."""
    model = victim.model if isinstance(victim, TransformersVictim) else None
    store = AnswerStore(root, victim.fingerprint() if isinstance(victim, TransformersVictim) else name)
    sets = image_sets(conditions)

    def is_answered(image: str) -> bool:
        return not any(
            store.unanswered(task, path(image), asked[image])
            for _, _, path in sets
            for task, asked in questions
            if image in asked
        )

    mine = shards.my_share_of_unfinished(sorted({image for _, asked in questions for image in asked}), is_answered)
    mine = sorted(mine, key=lambda image: [image in asked for _, asked in questions])  # keeps batches full
    groups = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    total = len(sets) * sum(image in asked for _, asked in questions for image in mine)
    with tqdm(total=total, desc="answers", unit="image", disable=not (mine and shards.is_leader())) as bar:
        for _, _, path in sets:
            for group in groups:
                with nullcontext() if model is None else each_image_encoded_once(model):
                    for task, asked in questions:
                        work = [(path(image), asked[image]) for image in group if image in asked]
                        store.fill(victim, task, work, batch_size, bar.update)
    return store
