"""Text, JSON and JSON Lines, with errors that name the file and the line."""

import itertools
import json
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any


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
