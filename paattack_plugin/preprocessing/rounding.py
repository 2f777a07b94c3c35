"""Whether a victim's loss reads its photo as an 8-bit file, as it does by default."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_KEEPS_FLOATS = ContextVar("keeps_floats", default=False)


@contextmanager
def keeping_floats(keep: bool = True) -> Iterator[None]:
    """For a budget under one level, which rounding would erase."""
    token = _KEEPS_FLOATS.set(keep)
    try:
        yield
    finally:
        _KEEPS_FLOATS.reset(token)


def is_rounded() -> bool:
    return not _KEEPS_FLOATS.get()
