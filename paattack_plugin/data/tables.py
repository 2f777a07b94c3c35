"""The one way in: a file, a folder of shards or an iterable becomes tables of rows."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..files import StrPath
from .delimited import delimited_rows, is_label_list, label_list_rows
from .parquet import parquet_class_names, parquet_rows
from .rows import LayoutError, Row, column_key, is_blank
from .text_files import first_lines, is_json_lines, json_lines, read_json

Source = StrPath | Iterable[Mapping[str, Any]]

_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$|^part-\d+.*$|^\d+$")
_NOT_TABLES = {
    b"PK\x03\x04": 'is a workbook or a zip archive; save the sheet as "CSV UTF-8", or unpack the archive',
    b"\xd0\xcf\x11\xe0": 'is a workbook; save the sheet as "CSV UTF-8"',
    b"\x1f\x8b": "is compressed; unpack it",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
}


class Table:
    """Rows given in Python, and the interface of those in a file."""

    path: Path | None = None
    is_in_folder = False  # found in a folder of shards, and not named by the user
    is_keyed = False  # one JSON object with a row for each id, as GQA and ScienceQA are published
    document: Any = None  # all of a JSON file, for the publishers' nested layouts

    def __init__(self, entries: Iterable[Any]) -> None:
        self.entries: Any = entries

    def __str__(self) -> str:
        return str(self.path or "The rows")

    @property
    def can_reread(self) -> bool:
        return self.path is not None or hasattr(self.entries, "__len__")

    def rows(self) -> Iterator[Row]:
        return self._linked(self._rows())

    def _linked(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if self.can_reread:
                row.is_used = self._is_used
            yield row

    def _is_used(self, key: str) -> bool:
        return key in self._used_keys

    @cached_property
    def _used_keys(self) -> set[str]:
        return {key for row in self._rows() for key, value in row.cells.items() if not is_blank(value)}

    def _rows(self) -> Iterator[Row]:
        return (Row.of(entry, number, f"row {number + 1}") for number, entry in enumerate(self.entries))

    def pick(self, numbers: Collection[int]) -> Iterator[Row]:
        return self._linked(self._pick(numbers))

    def _pick(self, numbers: Collection[int]) -> Iterator[Row]:
        if self.path is None and hasattr(self.entries, "__getitem__"):
            return (Row.of(self.entries[number], number, f"row {number + 1}") for number in numbers)
        return (row for row in self._rows() if row.number in numbers)

    @cached_property
    def class_names(self) -> dict[str, tuple[str, ...]]:
        """By column: what its whole numbers stand for, where a `datasets.Dataset` or its file says so."""
        features = getattr(self.entries, "features", None) or {}
        return {column_key(name): tuple(each.names) for name, each in features.items() if hasattr(each, "names")}


class _File(Table):
    path: Path

    def __init__(self, path: Path) -> None:
        super().__init__(())
        self.path = path


class _Parquet(_File):
    def _rows(self) -> Iterator[Row]:
        return parquet_rows(self.path)

    def _pick(self, numbers: Collection[int]) -> Iterator[Row]:
        return (row for row in parquet_rows(self.path, numbers) if row.number in numbers)

    @cached_property
    def class_names(self) -> dict[str, tuple[str, ...]]:
        return parquet_class_names(self.path)


class _Delimited(_File):
    def _rows(self) -> Iterator[Row]:
        return delimited_rows(self.path)


class LabelList(_File):
    """A file's name and its class on each line, with no header, as in ImageNet's val.txt."""

    def _rows(self) -> Iterator[Row]:
        return label_list_rows(self.path)


class _JsonLines(_File):
    def _rows(self) -> Iterator[Row]:
        return (Row.of(entry, number, f"line {line}") for number, (line, entry) in enumerate(json_lines(self.path)))


class _Json(_File):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.document = content = read_json(path)
        if isinstance(content, dict) and content and all(isinstance(each, dict) for each in content.values()):
            self.is_keyed = True
            content = [{"id": key, **entry} for key, entry in content.items()]
        elif isinstance(content, dict):
            wrapped = [content[key] for key in ("data", "rows", "questions", "annotations") if key in content]
            content = next((each for each in wrapped if isinstance(each, list)), [content])
        self.entries = content


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def open_tables(source: Source) -> list[Table]:
    if not isinstance(source, str | os.PathLike):
        if hasattr(source, "to_dict") and hasattr(source, "iloc"):  # a pandas table iterates over its column names
            return [Table(source.to_dict("records"))]
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise TypeError(f"Expected a file or an iterable of rows, such as dataset['test']; got {source!r:.80}.")
        return [Table(source)]
    path = Path(source)
    if not path.is_dir():
        return [_open_file(path)]
    if not (shards := find_shards(path)):
        raise ValueError(f"{path} is a folder with no .parquet files; give the annotation file itself.")
    tables = list(map(_open_file, shards))
    for table in tables:
        table.is_in_folder = True
    return tables


def find_shards(folder: Path) -> list[Path]:
    found = folder.rglob("*.[pP][aA][rR][qQ][uU][eE][tT]")
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def _open_file(path: Path) -> Table:
    with path.open("rb") as file:
        start = file.read(32)
    for signature, cause in _NOT_TABLES.items():
        if start.startswith(signature):
            raise ValueError(f"{path} {cause}.")
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return _Parquet(path)
    opening = "".join(first_lines(path, 1)).lstrip()[:1]
    if opening in ("{", "[") or (opening and path.suffix.lower() in (".json", ".jsonl")):
        return _JsonLines(path) if is_json_lines(path) else _Json(path)
    return LabelList(path) if is_label_list(path) else _Delimited(path)


def split_names(tables: Sequence[Table]) -> list[str]:
    """For each table, the part of its path that tells it from the others. Shards of one file share theirs."""
    paths = [_path_parts(table) or (f"rows {number}",) for number, table in enumerate(tables, 1)]
    if len(set(paths)) < 2:
        return [""] * len(tables)
    if len(set(paths)) == len({path[-1] for path in paths}) and all(path[-1] for path in paths):
        return [path[-1] for path in paths]
    shared = set.intersection(*map(set, paths))
    return ["/".join(part for part in path if part and part not in shared) or path[-2] for path in paths]


def _path_parts(table: Table) -> tuple[str, ...]:
    if table.path is None:
        return ()
    stem, is_numbered = _SHARD.subn("", table.path.stem) if isinstance(table, _Parquet) else (table.path.stem, 0)
    if table.is_in_folder and not is_numbered:
        stem = ""
    return (*Path(os.path.abspath(table.path)).parent.parts, stem)


def entries(document: Mapping[str, Any], field: str) -> Iterator[Row]:
    """The rows of one list in a publisher's JSON."""
    if not isinstance(listed := document.get(field), list):
        raise LayoutError(f'no list "{field}" among its fields {", ".join(list(document)[:30])}')
    return (Row.of(entry, number, f"entry {number + 1} of {field}") for number, entry in enumerate(listed))
