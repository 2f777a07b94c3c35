"""Annotation files, with errors that name the file and the line."""

import json
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    return _parse(_read(path), path, first_line=1, kind="JSON")


def read_json_lines(path: Path) -> list[Any]:
    lines = enumerate(_read(path).split("\n"), 1)
    return [_parse(line, path, number, "JSON Lines, one object a line") for number, line in lines if line.strip()]


def text(value: object) -> str:
    """A field that has to be text. Numbers pass, since answers such as 2 are often stored as numbers."""
    if not isinstance(value, str | int | float):
        raise TypeError(f"expected text but found {json.dumps(value)[:60]}")
    return str(value).strip()


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it again with that encoding.") from error


def _parse(content: str, path: Path, first_line: int, kind: str) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {first_line + error.lineno - 1}: not valid {kind} ({error.msg}).") from error
