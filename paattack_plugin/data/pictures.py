"""Pictures inside annotation files. Only their places are remembered, until some are asked for."""

import base64
import binascii
import io
import re
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from ..files import sha256, write_bytes
from .rows import IMAGE, Row, as_list, identifier, is_blank
from .tables import Table

_SUFFIXES = {
    b"\xff\xd8\xff": ".jpg",
    b"\x89PNG": ".png",
    b"RIFF": ".webp",
    b"GIF8": ".gif",
    b"II*\0": ".tif",
    b"MM\0*": ".tif",
}
_LONGEST_INDEX = 64  # VLMEvalKit's rule
_LONGEST_NAME = 1024


class NotOnePictureError(TypeError):
    """A row that cannot be asked about. Its text is the cause."""


class Pictures:
    """Named by their content, so that a repeated picture is one image and no file chooses where we write."""

    def __init__(self) -> None:
        self._rows: dict[str, tuple[Table, int]] = {}
        self._spooled: dict[str, tuple[int, int]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._rows or name in self._spooled

    def __iter__(self) -> Iterator[str]:
        return iter([*self._rows, *self._spooled])

    def __len__(self) -> int:
        return len(self._rows) + len(self._spooled)

    def image_of(self, table: Table, row: Row) -> str | int:
        """The name of the row's picture if it holds one, and otherwise the name or id that it gives."""
        held = _held(row)
        if isinstance(held, str | int):
            return held
        name = _name(held)
        if name not in self:
            if table.can_reread:
                self._rows[name] = table, row.number
            else:
                self._spooled[name] = self._spool.seek(0, io.SEEK_END), self._spool.write(_file_content(held))
        return name

    def write(self, names: Iterable[str], folder: Path) -> None:
        """Each of `names` that is held here becomes `folder / name`, in one pass over the rows."""
        wanted: dict[Table, dict[int, str]] = defaultdict(dict)
        for name in names:
            if name in self._spooled:
                start, size = self._spooled[name]
                self._spool.seek(start)
                write_bytes(folder / name, self._spool.read(size))
            elif name in self._rows and not (folder / name).is_file():
                table, number = self._rows[name]
                wanted[table][number] = name
        for table, by_row in wanted.items():
            for row in table.pick(set(by_row)):
                held = _held(row)
                if isinstance(held, str | int) or _name(held) != by_row[row.number]:
                    break
                write_bytes(folder / by_row.pop(row.number), _file_content(held))
            if by_row:
                raise ValueError(f"{table} changed while it was in use; run again.")

    @cached_property
    def _spool(self) -> IO[bytes]:
        """For the pictures of an iterator, which cannot be read twice."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _held(row: Row) -> Any:
    """A file's bytes, a Pillow image, a name or an id."""
    listed = [each for cell in row.several(*IMAGE) for each in _listed(cell)]
    given = [each.get("bytes") or each.get("path") if isinstance(each, Mapping) else each for each in listed]
    if not (given := [each for each in given if not is_blank(each)]):
        raise NotOnePictureError("no picture")
    value, *others = given
    if any(each != value for each in others):
        raise NotOnePictureError("several pictures")
    if isinstance(value, bytes | int) or hasattr(value, "getexif"):
        return value
    name = identifier(str(value) if isinstance(value, Path) else value)
    return _decoded(name) or name


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        is_list = cell.startswith(("['", '["', "[]"))
    else:
        is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1
    return listed if is_list and (listed := as_list(cell)) is not None else [cell]


def _decoded(cell: str) -> bytes | None:
    if len(cell) <= _LONGEST_INDEX:
        return None
    packed = "".join(re.sub(r"^data:[\w/+.-]*;base64,", "", cell).split()).rstrip("=")
    try:
        content = base64.b64decode(packed + "=" * (-len(packed) % 4), validate=True)
    except (binascii.Error, ValueError):
        if len(cell) > _LONGEST_NAME:
            raise TypeError("its image is neither a file's name nor a whole picture in base64") from None
        return None
    return content if len(cell) > _LONGEST_NAME or content.startswith((*_SUFFIXES, b"BM")) else None


def _name(picture: Any) -> str:
    if isinstance(picture, bytes):
        suffix = next((suffix for start, suffix in _SUFFIXES.items() if picture.startswith(start)), ".img")
        return sha256(picture)[:32] + suffix
    from ..images import as_viewed, content_hash  # loads torch, which reading files does without

    return content_hash(as_viewed(picture))[:32] + ".png"


def _file_content(picture: Any) -> bytes:
    if isinstance(picture, bytes):
        return picture
    from ..images import as_viewed

    buffer = io.BytesIO()
    as_viewed(picture).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
