"""Helpers for the `read` of a task of your own."""

from pathlib import Path
from typing import Any

from ...data.rows import text
from ...data.text_files import json_lines, read_json

__all__ = ["read_json", "read_json_lines", "text"]


def read_json_lines(path: Path) -> list[Any]:
    return [entry for _, entry in json_lines(path)]
