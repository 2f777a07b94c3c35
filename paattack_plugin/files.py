"""Writing files so that a reader, or a crash, sees the old content or the new and nothing between."""

import hashlib
import json
import os
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

StrPath = str | os.PathLike[str]
PARTIAL_FILES = ".paattack-*.partial"


@contextmanager
def errors_naming(path: StrPath) -> Iterator[None]:
    """A failed write, as on a full disk, names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    except RuntimeError as error:  # torch.save hides the cause behind its own
        if not isinstance(cause := error.__context__, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, os.fspath(path)) from error


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_beside(path)
    try:
        with errors_naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write atomically. A file that already has this content is not touched."""
    if path.is_file() and path.read_bytes() == content:
        return
    with atomic_file(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def name_hash(*parts: object) -> str:
    """A file-safe key for names of any length or script."""
    return sha256(json.dumps(parts).encode())[:32]


def printable(text: object) -> str:
    """With control characters escaped, so that a name or an answer cannot drive the terminal."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in str(text))


def link(existing: Path, path: Path) -> None:
    """Give a file a second name, which takes no space where the file system has hard links."""
    if path.is_file() and path.samefile(existing):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_beside(path)
    try:
        os.link(existing, partial)
    except OSError:
        write_bytes(path, existing.read_bytes())
    else:
        partial.replace(path)


def _partial_beside(path: Path) -> Path:
    return path.with_name(PARTIAL_FILES.replace("*", uuid.uuid4().hex))


class Digests:
    """The SHA-256 of files, for one command. A file is read once, however many names it has."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def of(self, path: Path) -> str:
        """Empty for a file that cannot be read."""
        try:
            if not path.is_file():
                return ""
            if (state := _state(path)) not in self._known:
                self._known[state] = sha256(path.read_bytes())
        except OSError:
            return ""
        return self._known[state]

    def note(self, path: Path, digest: str) -> None:
        """For a file that has just been written."""
        self._known[_state(path)] = digest


def _state(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino or hash(path), status.st_size, status.st_mtime_ns
