"""CSV and TSV files, and lists of labels with no header."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from .rows import IMAGE, Row, column_key, named_cells
from .text_files import first_lines, lines

_DELIMITERS = ",\t;|"
_TITLE_LINES = 30
_LONGEST_CELL = 2**31 - 1  # a cell may hold a whole picture
_IMAGE_KEYS = set(map(column_key, IMAGE))
_LABELLED = re.compile(
    r'[\s",;|]*([^",;|\t]+?\.(?:jpe?g|png|webp|bmp|tiff?))[\s",;|]+(-?\d+(?:\.0+)?|n\d{8})[\s",;|]*',
    re.I,
)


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
        # A cell past the last name may have been pushed there by a delimiter inside another.
        width = max((place for place, name in enumerate(header, 1) if name.strip()), default=0)
        for cells in reader:
            if any(map(str.strip, cells[width:])):
                advice = f"name each column, and quote cells that hold {delimiter!r}"
                raise csv.Error(f"{len(cells)} cells under {width} columns; {advice}")
            if skipped + reader.line_num > line and _holds_another_row(cells, header[:width], delimiter):
                raise csv.Error('a stray quote joins it to the next rows; write the quote as "" inside a quoted cell')
            if any(map(str.strip, cells)) and cells != header:
                place = f"line {line}"
                named = named_cells(itertools.zip_longest(header[:width], cells[:width]), place)
                yield Row(named, header, next(numbers), place, typed=False, has_decimal_commas=delimiter == ";")
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: not a valid table ({error}).") from error


def _holds_another_row(cells: Sequence[str], header: Sequence[str], delimiter: str) -> bool:
    """For a row of several lines. Prose has commas too, so there a later line must name an image as well."""
    place = next((place for place, name in enumerate(header) if column_key(name) in _IMAGE_KEYS), 0)
    first, *later = (line.split(delimiter) for line in re.split(r"\r\n?|\n", delimiter.join(cells)))
    own = {_kind_of_name(each[place]) for each in (first, cells) if place < len(each)}
    whole = [line for line in later if len(line) >= len(header)]
    return any(_kind_of_name(line[place]) in own or (delimiter == "\t" and len(first) >= len(header)) for line in whole)


def _kind_of_name(cell: str) -> str:
    if re.search(r"(?i)\.(?:jpe?g|png|webp|bmp|tiff?)\s*$|^\S{64}", cell):
        return "a picture"
    return re.sub(r"\d+", "0", cell.strip())


def _find_header(path: Path) -> tuple[int, str]:
    """The number of lines above the header, which is the first to name an image column, and its delimiter."""
    first: tuple[int, str] | None = None
    with closing(lines(path)) as found:  # type: ignore[type-var]
        for skipped, line in enumerate(itertools.islice(found, _TITLE_LINES)):
            split = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
            for mark, cells in split.items():
                if sum(map(bool, cells)) > 1 and _IMAGE_KEYS & {column_key(cell).removesuffix("1") for cell in cells}:
                    return skipped, mark
            if first is None and line.strip():
                first = skipped, max(split, key=lambda mark: len(split[mark]))
    return first or (0, ",")


def is_label_list(path: Path) -> bool:
    return any(len(line) < 4096 and _LABELLED.fullmatch(line) for line in first_lines(path, 1))


def label_list_rows(path: Path) -> Iterator[Row]:
    numbers = itertools.count()
    for line, content in enumerate(lines(path), 1):
        if found := _LABELLED.fullmatch(content):
            cells = {"image": found[1], "label": found[2]}
            yield Row(cells, list(cells), next(numbers), f"line {line}", typed=False)
        elif content.strip(f'{_DELIMITERS}" \r\n'):
            raise ValueError(f"{path}, line {line}: {content.strip()!r:.60} is not an image's name and a class index.")
