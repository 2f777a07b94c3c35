"""One row of annotations, whatever file it came from."""

import ast
import json
import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

# The names that a column goes by, the preferred one first.
IMAGE = (
    *("image", "img", "picture", "photo", "image_path", "img_path", "image_file", "image_name", "file_name"),
    *("file_path", "file", "path", "image_id", "img_id", "coco_id", "img_name", "images"),
)
QUESTION = ("question", "text", "prompt", "query", "question_text")
ANSWER = ("answer", "label", "gt_answer", "correct_answer", "ground_truth", "gt", "target")
SPLIT = ("category", "split", "subset")
ID = ("question_id", "index", "id")

_NUMBERED = re.compile(r"(.*[^\d.#(])[.#(]?(\d{1,4})\)?")  # pandas calls a second "answer" column "answer.1"
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+ ?%?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3} ?%?")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


class LayoutError(ValueError):
    """The file is not what the task expects. The task adds what it does expect."""


@lru_cache(maxsize=4096)
def column_key(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).casefold()


@lru_cache(maxsize=256)
def _with_keys(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(name, column_key(name)) for name in names]


@lru_cache(maxsize=256)
def numbered_keys(keys: tuple[str, ...]) -> dict[str, dict[str, int]]:
    """By stem, each column that is the stem and a number, with that number."""
    found: dict[str, dict[str, int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, keys)):
        found.setdefault(match[1], {})[match[0]] = int(match[2])
    return found


def text(value: object) -> str:
    """A field that has to be text. Numbers pass, since answers such as 2 are often stored as numbers."""
    if isinstance(value, str):
        return value.strip()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"expected text but found {value!r:.60}")
    # A table's column of whole numbers turns to floats once it has a gap.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def identifier(value: object) -> str:
    """An id or a label. In a table's text too, 7.0 is 7."""
    whole, _, fraction = (written := text(value)).partition(".")
    return whole if whole.removeprefix("-").isdecimal() and set(fraction) == {"0"} else written


def usual_spellings(names: Iterable[str], ignore_case: bool = True) -> dict[str, str]:
    """The commonest way that each name is typed, across Unicode forms, spacing and a closing full stop."""
    usual: dict[str, str] = {}
    spellings = {}
    for name, _ in Counter(names).most_common():
        plain = " ".join(unicodedata.normalize("NFKC", name).split()).rstrip(".")
        spellings[name] = usual.setdefault(plain.casefold() if ignore_case else plain, name)
    return spellings


def class_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Letter case is not guessed at: ImageNet's Cardigan is a dog, and its cardigan is not."""
    spellings = usual_spellings(labels, ignore_case=False)
    for name, other in usual_spellings(spellings.values()).items():
        if name != other:
            raise TypeError(f"the classes {other!r} and {name!r} differ only in case; spell them alike, or rename one")
    return spellings


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, list) and not value)


def as_list(value: Any) -> list[Any] | None:
    """A list, also from a cell that holds one as JSON, Python or NumPy writes it. None for a single value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(value)
    if not (isinstance(value, str) and (cell := value.strip()).startswith("[") and cell.endswith("]")):
        return None
    if re.fullmatch(rf"\[\s*(?:(?:{_STRING})\s*)+\]", cell):  # NumPy's, which Python would join into one string
        cell = f"[{','.join(re.findall(_STRING, cell))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            return list(parse(cell))
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            continue
    raise TypeError(f'the list {cell:.60} cannot be read; write it as ["first", "second"]')


@dataclass
class Row:
    """Columns are found by any of their names, ignoring case, spaces and underscores."""

    cells: Mapping[str, Any]  # by `column_key`
    header: Sequence[str]  # as the file spells it
    number: int  # its position among the rows, from 0
    place: str  # for messages: "line 3"
    typed: bool = True  # False where the file cannot tell the number 2 from the text "2"
    is_used: Callable[[str], bool] = lambda key: True  # whether any row of its table has a value in that column
    has_decimal_commas: bool = False  # a spreadsheet parts cells by semicolons where it writes 12.5 as 12,5

    @classmethod
    def of(cls, entry: Any, number: int, place: str) -> "Row":
        if not isinstance(entry, Mapping):
            raise LayoutError(f"{place}: {entry!r:.60} is not a row with named columns")
        return cls(named_cells(entry.items(), place), list(entry), number, place)

    def column(self, *names: str) -> str | None:
        """The first of these columns, if it has a value here. Only one that is blank in every row is passed over."""
        blank: list[str] = []
        for name, key in _with_keys(names):
            if key in self.cells:
                if not is_blank(self.cells[key]):
                    return None if any(map(self.is_used, blank)) else name
                blank.append(key)
        return None

    def get(self, *names: str) -> Any:
        name = self.column(*names)
        return None if name is None else self.cells[column_key(name)]

    def need(self, *names: str) -> Any:
        if name := self.column(*names):
            if further := [key for key in self.numbered(name) if not is_blank(self.cells[key])]:
                raise TypeError(f'it has both "{name}" and "{further[0]}", and a row can have only one')
            return self.cells[column_key(name)]
        if present := [name for name in names if self.has(name)]:
            raise TypeError(f'"{present[0]}" is empty')
        raise LayoutError(f'{self.place}: no "{names[0]}" among the columns {list_columns(self.header)}')

    def with_point(self, answer: str, may_be_text: bool = False) -> str:
        """An answer of 12,5 as 12.5, where the file writes numbers so."""
        if not (self.has_decimal_commas and _DECIMAL_COMMA.fullmatch(answer)):
            return answer
        pointed = answer.replace(".", "").replace(",", ".")
        if may_be_text or _THOUSANDS.fullmatch(answer):
            raise TypeError(
                f"the comma in {answer} may be a decimal one; write {pointed} if it is, or save the file with commas "
                "between its cells"
            )
        return pointed

    def has(self, name: str) -> bool:
        return column_key(name) in self.cells

    def numbered(self, *names: str) -> dict[str, int]:
        """The keys of columns such as caption_1 and caption_2, blank ones too, each with its number."""
        if not (stems := numbered_keys(tuple(self.cells))):
            return {}
        return {key: place for _, stem in _with_keys(names) for key, place in stems.get(stem, {}).items()}

    def several(self, *names: str) -> list[Any]:
        """The value of one of these columns, then those of the numbered ones that go with it."""
        name = self.column(*names)
        stems = [each.removesuffix("s") for each in names[: names.index(name) + 1 if name else None]]
        numbered = next(filter(None, (self.numbered(stem, f"{stem}s") for stem in stems)), {})
        values = [self.cells[key] for key in numbered if not is_blank(self.cells[key])]
        if name is None:
            return values
        first = self.cells[column_key(name)]
        # Beside answer_1 to answer_10, "answer" may only repeat them, and "label" is something else.
        is_whole = any(place <= 1 and "." not in key for key, place in numbered.items())
        repeats = is_whole and (first in values or as_list(first) == values or not self.numbered(name, stems[-1]))
        return values if values and repeats else [first, *values]


def named_cells(pairs: Iterable[tuple[Any, Any]], place: str) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in pairs:
        key = column_key(name)
        if key not in cells or is_blank(cells[key]):
            cells[key] = value
        elif key and not is_blank(value) and value != cells[key]:
            raise LayoutError(f'{place}: two columns are named "{name}", and they differ')
    return cells


def list_columns(names: Iterable[object]) -> str:
    return ", ".join(f'"{name!s:.40}"' for name in list(names)[:30])
