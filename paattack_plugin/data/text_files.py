"""JSON, JSON Lines, CSV and TSV, with errors that name the file and the line."""

import csv
import itertools
import json
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from .rows import IMAGE, Row, column_key, named_cells

_DELIMITERS = ",\t;|"
_TITLE_LINES = 30
_LONGEST_CELL = 2**31 - 1  # a cell may hold a whole picture


def lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise ValueError(
            f'{path} is not UTF-8 text; save it again with that encoding ("CSV UTF-8" in a spreadsheet).'
        ) from error


def first_lines(path: Path, count: int) -> list[str]:
    """Less the blank ones."""
    with closing(lines(path)) as found:  # type: ignore[type-var]
        return list(itertools.islice(filter(str.strip, found), count))


def is_json_lines(path: Path) -> bool:
    """Whatever the suffix, since POPE publishes JSON Lines as .json."""
    head = first_lines(path, 2)
    with suppress(ValueError, RecursionError):
        return len(head) == 2 and isinstance(json.loads(head[0]), dict)
    return False


def read_json(path: Path) -> Any:
    return _parse("".join(lines(path)), path, first_line=1, kind="JSON")


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            yield number, _parse(line.rstrip(), path, number, "JSON Lines, one object a line")


def _parse(content: str, path: Path, first_line: int, kind: str) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {first_line + error.lineno - 1}: not valid {kind} ({error.msg}).") from error
    except RecursionError as error:
        raise ValueError(f"{path}, line {first_line}: not valid {kind} (nested too deeply).") from error


def delimited_rows(path: Path) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    skipped, delimiter = _find_header(path)
    reader = csv.reader(
        itertools.islice(lines(path), skipped, None), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    numbers, line = itertools.count(), skipped + 1
    try:
        header = next(reader, [])
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"{len(cells)} cells under {len(header)} columns; quote cells that hold {delimiter!r}")
            if any(map(str.strip, cells)) and cells != header:
                place = f"line {line}"
                named = named_cells(itertools.zip_longest(header, cells[: len(header)]), place)
                yield Row(named, header, next(numbers), place, typed=False)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: not a valid table ({error}).") from error


def _find_header(path: Path) -> tuple[int, str]:
    """The number of lines above the header, which is the first to name an image column, and its delimiter."""
    known = set(map(column_key, IMAGE))
    first: tuple[int, str] | None = None
    with closing(lines(path)) as found:  # type: ignore[type-var]
        for skipped, line in enumerate(itertools.islice(found, _TITLE_LINES)):
            split = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
            for mark, cells in split.items():
                if sum(map(bool, cells)) > 1 and known & set(map(column_key, cells)):
                    return skipped, mark
            if first is None and line.strip():
                first = skipped, max(split, key=lambda mark: len(split[mark]))
    return first or (0, ",")
