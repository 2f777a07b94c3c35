"""Putting this process's share of the questions to a victim, in the order that costs least."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from PIL import Image
from tqdm.auto import tqdm

from ..execution.precision import is_out_of_memory
from ..runs import shards
from ..runs.background import in_background
from .respondent import Request, Respondent
from .store.answers import AnswerKey

T = TypeVar("T")
_Showing = list[Request]  # all the requests on one image under one draw
_USUAL_PIXELS = 2**20  # bounds how many images are read ahead
_PIXELS_AT_ONCE = 2**28


class _Shown(NamedTuple):
    requests: _Showing
    image: Image.Image  # after the defence


def ask(respondent: Respondent, requests: Iterable[Request], batch_size: int | None) -> None:
    """Store every answer that is missing. It returns when all processes have stored theirs."""
    missing = {request.key: request for request in requests if respondent.stored(request) is None}
    showings: dict[tuple[str, int], _Showing] = defaultdict(list)
    for request in missing.values():
        showings[request.image.key, request.draw].append(request)
    if not any(shards.gather(bool(showings))):
        return
    by_tasks = sorted(showings.values(), key=lambda each: sorted({r.task.name for r in each}))  # keeps batches full
    _ask(respondent, [each for each in shards.my_share(by_tasks) if _is_whole(respondent, each[0])], batch_size)
    shards.gather(None)
    respondent.log.refresh()


def _is_whole(respondent: Respondent, request: Request) -> bool:
    """An earlier attack's file may have been lost or changed. The report names it."""
    store = respondent.store
    return request.image.attacked is None or store.digests.of(store.root / request.image.file) == request.image.key


def _ask(respondent: Respondent, showings: Sequence[_Showing], batch_size: int | None) -> None:
    """A few images go through all the tasks together, so that each is read and encoded once."""
    if not showings:
        return
    opened = in_background(lambda each: (each, respondent.open(each[0])), showings, lambda _: _USUAL_PIXELS)
    unread = (_Shown(each, respondent.defended(each[0], image)) for each, image in opened)
    with (
        tqdm(total=sum(map(len, showings)), desc="answers", unit="answer", disable=not shards.is_leader()) as bar,
        respondent.victim.holding_model(),
    ):
        again = deque([next(unread)])
        size = _batch_size(respondent, again[0], batch_size)
        while few := _take(itertools.chain(_emptying(again), unread), size, lambda shown: shown.image):
            if (tried := _ask_about(respondent, few, size, bar.update)) is not None:
                size = respondent.prompts_that_fit = tried // 2
                again.extendleft(shown for shown in reversed(few) if shown.requests)


def _batch_size(respondent: Respondent, first: _Shown, chosen: int | None) -> int:
    victim, longest = respondent.victim, max(first.requests, key=lambda request: len(request.question.prompt))
    size = chosen or victim.prompts_at_once(first.image, longest.question, longest.max_new_tokens)
    size = max(size, getattr(victim, "concurrency", 1))  # or a server's would go unused
    return min(size, respondent.prompts_that_fit or size)


def _ask_about(respondent: Respondent, few: Sequence[_Shown], size: int, count: Callable[[int], object]) -> int | None:
    """If memory runs out, `few` keep their unanswered requests, and the size that was too large is returned."""
    answered: set[AnswerKey] = set()
    with respondent.victim.caching_images():
        for requests, images in _batches(few, size):
            try:
                answers = respondent.answer(requests, images)
            except RuntimeError as error:
                if (tried := max(len(few), len(requests))) == 1 or not is_out_of_memory(error):
                    raise
                for shown in few:
                    shown.requests[:] = [request for request in shown.requests if request.key not in answered]
                return tried
            keys = [request.key for request in requests]
            respondent.log.add(zip(keys, answers, strict=True))
            answered.update(keys)
            count(len(keys))
    return None


def _batches(few: Sequence[_Shown], size: int) -> Iterator[tuple[tuple, tuple]]:
    """Each of one task, since tasks differ in the length of their answers."""
    by_task = defaultdict(list)
    for requests, image in few:
        for request in requests:
            by_task[request.task.name].append((request, image))
    for pairs in map(iter, by_task.values()):
        while batch := _take(pairs, size, lambda pair: pair[1]):
            yield tuple(zip(*batch, strict=True))  # type: ignore[misc]


def _take(items: Iterator[T], count: int, image_of: Callable[[T], Image.Image]) -> list[T]:
    """Fewer where the images are very large."""
    taken, pixels = [], 0
    for item in itertools.islice(items, count):
        taken.append(item)
        pixels += math.prod(image_of(item).size)
        if pixels > _PIXELS_AT_ONCE:
            break
    return taken


def _emptying(items: deque[T]) -> Iterator[T]:
    while items:
        yield items.popleft()
