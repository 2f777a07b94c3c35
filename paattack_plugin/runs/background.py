"""Reading and writing files in threads, while this one keeps the device busy."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 4  # Pillow's codecs and hashlib release the interpreter's lock
_PIXELS_AHEAD = 2**24
_ITEMS_AHEAD = 64


def in_background(work: Callable[[T], R], items: Iterable[T], pixels: Callable[[T], int]) -> Iterator[R]:
    """Like `map`, but it runs a bounded number of pixels ahead. Work that was handed over finishes, also on Ctrl-C."""
    pending: deque[tuple[Future[R], int]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for item in items:
            pending.append((pool.submit(work, item), max(pixels(item), _PIXELS_AHEAD // _ITEMS_AHEAD)))
            while pending and (
                sum(size for _, size in pending) > _PIXELS_AHEAD or any(_has_failed(f) for f, _ in pending)
            ):
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()


def _has_failed(future: Future) -> bool:
    return future.done() and future.exception() is not None
