"""One command at a time on an output. The system drops the lock of a process that dies."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..files import name_hash
from . import shards


def locked(out: Path) -> AbstractContextManager[None]:
    """Hold a folder, which need not exist yet. Every process of a run enters this; it may be nested."""
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out} is a file; --out must be a folder.")
    return _held_by_leader(out.resolve() / ".paattack.lock", out)


def locked_file(out: Path) -> AbstractContextManager[None]:
    return _held_by_leader(out.resolve().with_name(f".paattack-{name_hash(out.resolve().name)}.lock"), out)


@contextmanager
def _held_by_leader(path: Path, out: Path) -> Iterator[None]:
    with ExitStack() as stack:
        shards.on_leader(lambda: stack.enter_context(_held(path, out)))
        yield


@contextmanager
def _held(path: Path, out: Path) -> Iterator[None]:
    made = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(
            f"Another paattack command is writing to {out}; wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:  # leave nothing behind a command that wrote nothing
            with suppress(OSError):
                path.unlink()
                for folder in made:
                    folder.rmdir()
        lock.release()
