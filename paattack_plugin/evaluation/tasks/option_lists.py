"""Where a row keeps a question's options: in a list, in columns, or inside the question."""

import re
from collections import Counter
from itertools import takewhile
from string import ascii_uppercase

from ...data.rows import ANSWER, ID, IMAGE, QUESTION, SPLIT, Row, as_list, column_key, is_blank, list_columns, text

_LABEL_STYLES = (r"\({}\)", r"\[{}\]", r"{}\.(?=\s)", r"{}\)", r"{}:")
_OWN_INSTRUCTION = re.compile(r"\s+(?:Please (?:answer|select|choose)|Answer (?:with|directly|the))\b.*")
_LETTER_COLUMNS = [(letter, f"option {letter}", f"choice {letter}") for letter in ascii_uppercase]
_SURE_LETTERS = 10  # later ones, such as X and Y, may be other columns
_KNOWN = {
    *map(column_key, (*IMAGE, *QUESTION, *ANSWER, *SPLIT, *ID, "hint", "choices", "options", "")),
    *("l2category", "source", "comment", "width", "height"),  # VLMEvalKit's, and the picture's size
}


def listed_options(row: Row) -> tuple[str, ...]:
    """Each in its place, so an option that is blank before a later one stays as an empty text."""
    given = row.get("choices", "options")
    if isinstance(given, dict):
        row, given = Row.of(given, row.number, row.place), None
    if given is None:
        cells = _lettered(row) or _numbered(row)
    elif (cells := as_list(given)) is None:  # type: ignore[assignment]
        raise TypeError(f'its choices {given!r:.60} are not a list; write them as ["first", "second"]')
    elif any(map(is_blank, cells)):
        raise TypeError("one of its choices is empty")
    if len(cells) > len(ascii_uppercase):
        raise TypeError("it can have at most 26 choices")
    return tuple("" if is_blank(cell) else text(cell) for cell in cells)


def _lettered(row: Row) -> list[object]:
    columns = list(takewhile(lambda names: any(map(row.has, names)), _LETTER_COLUMNS))
    for names in _LETTER_COLUMNS[len(columns) : _SURE_LETTERS]:
        if row.column(*names):
            raise TypeError(f"it has an option {names[0]}, and no option {ascii_uppercase[len(columns)]}")
    return _trimmed([row.get(*names) for names in columns])


def _numbered(row: Row) -> list[object]:
    places = row.numbered("option", "choice")
    cells = {place: row.cells[key] for key, place in places.items()}
    if len(cells) < len(places) or (places and row.column("option", "choice")):
        raise TypeError("its options' columns do not each have a number of their own; name them A, B, ...")
    return _trimmed([cells.get(place) for place in range(0 if 0 in cells else 1, max(cells, default=0) + 1)])


def _trimmed(cells: list[object]) -> list[object]:
    while cells and is_blank(cells[-1]):
        cells.pop()
    return cells


def check_no_hidden_options(row: Row, answer: str) -> None:
    """For a question in which we found none. Asked without its options, it would be scored as if the model failed."""
    if any(map(row.has, ("choices", "options", *_LETTER_COLUMNS[0]))) or row.numbered("option", "choice"):
        return  # the file has a place for options, so this question is open
    known = _KNOWN | row.numbered(*IMAGE).keys()
    unknown = {key: _parts(value) for key, value in row.cells.items() if key not in known and not is_blank(value)}
    is_letter, is_number = bool(re.fullmatch(r"\(?[A-Za-z][).]?", answer)), answer.isdecimal()
    stems = Counter(key[:-1] for key in unknown if len(key) > 2)
    lists = [key for key, parts in unknown.items() if len(parts) > 1 and (is_letter or is_number or answer in parts)]
    suspects = [key for key in unknown if stems[key[:-1]] > 1] or lists
    if len(unknown) > 1 and (is_letter or (not is_number and [answer] in unknown.values())):
        suspects = suspects or list(unknown)
    if suspects:
        names = list_columns(name for name in row.header if column_key(name) in suspects)
        raise TypeError(f'it has no options, unless in {names}; rename them "choices" or "A", "B", ..., or delete them')


def _parts(cell: object) -> list[str]:
    """Of a cell that may hold a list in any spelling."""
    written = str(list(cell.values()) if isinstance(cell, dict) else cell)
    marks = r"[,\n]" if written.startswith(("[", "(", "{")) else r"[;|\n]"
    return [part.strip("[](){}'\" ") for part in re.split(marks, written)]


def without_labels(options: tuple[str, ...]) -> tuple[str, ...]:
    """Some files list "A. cat", "B. dog"."""
    found = [
        re.fullmatch(rf"\(?{letter}[.):] +(.+)", each, re.S)
        for letter, each in zip(ascii_uppercase, options, strict=False)
    ]
    return tuple(each[1] for each in found if each) if all(found) else options


def inline_options(question: str) -> tuple[str, ...]:
    """Options that a file gives only inside the question: labels in one style and in order, best of all a line each."""
    for before in (r"^[^\S\n]*", r"(?<!\S)"):
        for style in _LABEL_STYLES:
            first, second = (re.compile(before + style.format(letter), re.MULTILINE) for letter in "AB")
            starts = [label for label in first.finditer(question) if second.search(question, label.end())]
            if not starts:
                continue
            labels = [starts[-1]]
            for letter in ascii_uppercase[1:]:
                if not (
                    label := re.compile(before + style.format(letter), re.MULTILINE).search(question, labels[-1].end())
                ):
                    break
                labels.append(label)
            ends = [*(label.start() for label in labels[1:]), len(question)]
            texts = [question[label.end() : end].strip() for label, end in zip(labels, ends, strict=True)]
            texts[-1] = _OWN_INSTRUCTION.sub("", texts[-1].partition("\n")[0])
            return tuple(each.strip().rstrip(",;") for each in texts)
    return ()
