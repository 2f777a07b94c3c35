"""Putting this process's share of the questions to a victim, in the order that costs least."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm.auto import tqdm

from ..images import open_image
from ..runs import shards
from .answers import Answer, AnswerStore
from .tasks import Question, Task
from .victims import Victim

ImageSet = Callable[[str], Path]  # from an image's name to its file
TaskQuestions = Sequence[tuple[Task, Mapping[str, Sequence[Question]]]]
CHECKED_ANSWERS = 4  # for each image set and task


class _Request(NamedTuple):
    task: Task
    file: Path
    question: Question


def probe(name: str, victim: Victim, task: Task, question: Question, image: Image.Image) -> str:
    """Ask one real question, so that a victim that cannot answer fails before the attacks and not after them."""
    try:
        return _answers(victim, task, [image], [question])[0]
    except (RuntimeError, LookupError, AttributeError) as error:  # the libraries' own, which name no victim
        raise RuntimeError(f"The victim {name} failed on its first {task.name} question: {error!r}") from error


def ask_victim(
    victim: Victim, store: AnswerStore, image_sets: Sequence[ImageSet], questions: TaskQuestions, batch_size: int
) -> None:
    """Store every answer that is missing. It returns when all processes have stored theirs."""
    for image_set in image_sets:
        requests = _requests(image_set, questions)
        shards.on_leader(partial(_accept_earlier_answers, victim, store, requests))
        _ask(victim, store, _my_share_of_missing(victim, store, requests), batch_size)
        shards.gather(None)


def check_stored_answers(victim: Victim, store: AnswerStore, image_set: ImageSet, questions: TaskQuestions) -> None:
    """For answers that will share a table with new ones, though nothing is asked on their task now."""
    shards.on_leader(partial(_accept_earlier_answers, victim, store, _requests(image_set, questions)))


def _requests(image_set: ImageSet, questions: TaskQuestions) -> list[list[_Request]]:
    """For each image, its requests over all tasks. One that comes again, as on a shared grey file, is left out."""
    by_image, seen = defaultdict(list), set()
    for task, asked in questions:
        for image, group in asked.items():
            file = image_set(image)
            for question in group:
                if (key := (task.max_new_tokens, file, question.prompt)) not in seen:
                    seen.add(key)
                    by_image[image].append(_Request(task, file, question))
    return [by_image[image] for image in sorted(by_image)]


def _my_share_of_missing(victim: Victim, store: AnswerStore, requests: list[list[_Request]]) -> list[list[_Request]]:
    """Dealt after the finished images are set aside, or a resumed run could leave one process all the work."""
    missing = [
        (image, [place for place, request in enumerate(group) if _stored(victim, store, request) is None])
        for image, group in shards.my_share(list(enumerate(requests)))
    ]
    unfinished = sorted((image, places) for share in shards.gather(missing) for image, places in share if places)
    return [[requests[image][place] for place in places] for image, places in shards.my_share(unfinished)]


def _stored(victim: Victim, store: AnswerStore, request: _Request) -> Answer | None:
    answer = store.answers(request.task, request.file, [request.question])[0]
    return answer if answer and answer.prompt == victim.prompt(request.question) else None


def _ask(victim: Victim, store: AnswerStore, images: list[list[_Request]], batch_size: int) -> None:
    """A few images go through all the tasks together, so that each is read and encoded once."""
    images = sorted(images, key=lambda group: sorted({each.task.name for each in group}))  # keeps batches full
    total = sum(map(len, images))
    with tqdm(total=total, desc="answers", unit="answer", disable=not (total and shards.is_leader())) as bar:
        for start in range(0, len(images), batch_size):
            with victim.remembering():
                opened = cache(open_image)
                for batch in _batches(images[start : start + batch_size], batch_size):
                    pictures, questions = [opened(each.file) for each in batch], [each.question for each in batch]
                    texts = _answers(victim, batch[0].task, pictures, questions)
                    for (task, file, question), text in zip(batch, texts, strict=True):
                        store.add(task, file, question, Answer(victim.prompt(question), text))
                    bar.update(len(batch))


def _batches(images: Sequence[Sequence[_Request]], size: int) -> list[list[_Request]]:
    """Each of one task, since tasks differ in the length of their answers."""
    by_task = defaultdict(list)
    for request in (request for group in images for request in group):
        by_task[request.task.name].append(request)
    return [same[start : start + size] for same in by_task.values() for start in range(0, len(same), size)]


def _answers(victim: Victim, task: Task, images: list[Image.Image], questions: list[Question]) -> Sequence[str]:
    # Copies, as a picture has other prompts too, and a victim may resize it in place.
    answers = victim.answer([image.copy() for image in images], questions, task.max_new_tokens)
    is_list = isinstance(answers, list | tuple) and len(answers) == len(questions)
    if not (is_list and all(isinstance(answer, str) for answer in answers)):
        raise TypeError(f"A victim must return a list of {len(questions)} strings, one a prompt; got {answers!r:.80}.")
    return answers


def _accept_earlier_answers(victim: Victim, store: AnswerStore, requests: list[list[_Request]]) -> None:
    """Stop if the victim has changed behind its key. Take over version 1 answers that it still gives."""
    flat = [request for group in requests for request in group]
    if victim.may_change_unseen() and (change := _first_change(victim, _known(victim, store, flat))):
        raise ValueError(f"{change} Give the victim a new name, or delete {store.folder} to ask everything again.")
    if next(store.root.glob("*.json"), None) is None or (key := victim.version_1_key(store.name)) is None:
        return
    missing = [request for request in flat if _stored(victim, store, request) is None]
    earlier = _known(victim, AnswerStore(store.root, key), missing)
    if change := _first_change(victim, earlier):
        if victim.may_change_unseen():
            raise ValueError(f"{change} Give the victim a new name.")
        return  # version 1 keys did not cover the processor, so these are another victim's
    for (task, file, question), answer in earlier:
        store.add(task, file, question, answer)


def _known(victim: Victim, store: AnswerStore, requests: list[_Request]) -> list[tuple[_Request, Answer]]:
    return [(request, answer) for request in requests if (answer := _stored(victim, store, request))]


def _first_change(victim: Victim, known: list[tuple[_Request, Answer]]) -> str | None:
    """Ask a few stored questions again, and describe the first that gets another answer."""
    by_task = defaultdict(list)
    for request, answer in known:
        by_task[request.task.name].append((request, answer))
    for pairs in by_task.values():
        # Two different answers are among them: a victim that now always says yes must meet a stored no.
        different = list({answer.text: index for index, (_, answer) in enumerate(pairs)}.values())[:2]
        spread = range(0, len(pairs), -(-len(pairs) // CHECKED_ANSWERS))
        for index in list(dict.fromkeys([*different, *spread]))[:CHECKED_ANSWERS]:
            (task, file, question), answer = pairs[index]
            if (now := _answers(victim, task, [open_image(file)], [question])[0]) != answer.text:
                return (
                    f"The victim no longer gives its stored answers: to {answer.prompt!r:.80} on {file} "
                    f"it said {answer.text!r:.80}, and now says {now!r:.80}."
                )
    return None
