"""Putting this process's share of the questions to a victim, in the order that costs least."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from PIL import Image
from tqdm.auto import tqdm

from ..runs import shards
from ..runs.background import in_background
from .respondent import Request, Respondent

_Showing = list[Request]  # all the requests on one image under one draw
_USUAL_PIXELS = 2**20  # bounds how many images are read ahead


def ask(respondent: Respondent, requests: Iterable[Request], batch_size: int) -> None:
    """Store every answer that is missing. It returns when all processes have stored theirs."""
    batch_size = max(batch_size, getattr(respondent.victim, "concurrency", 1))  # or a server's would go unused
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


def _ask(respondent: Respondent, showings: Sequence[_Showing], batch_size: int) -> None:
    """A few images go through all the tasks together, so that each is read and encoded once."""
    total = sum(map(len, showings))
    opened = in_background(lambda each: (each, respondent.open(each[0])), showings, lambda _: _USUAL_PIXELS)
    with (
        tqdm(total=total, desc="answers", unit="answer", disable=not (total and shards.is_leader())) as bar,
        respondent.victim.holding_model(),
    ):
        while few := list(itertools.islice(opened, batch_size)):
            shown = [(each, respondent.defended(each[0], image)) for each, image in few]
            with respondent.victim.caching_images():
                for requests, images in _batches(shown, batch_size):
                    answers = respondent.answer(requests, images)
                    respondent.log.add(zip((request.key for request in requests), answers, strict=True))
                    bar.update(len(requests))


def _batches(shown: Sequence[tuple[_Showing, Image.Image]], size: int) -> Iterator[tuple[tuple, tuple]]:
    """Each of one task, since tasks differ in the length of their answers."""
    by_task = defaultdict(list)
    for requests, image in shown:
        for request in requests:
            by_task[request.task.name].append((request, image))
    for pairs in by_task.values():
        for start in range(0, len(pairs), size):
            yield tuple(zip(*pairs[start : start + size], strict=True))  # type: ignore[misc]
