"""What the built-in tasks share: each reads rows, from whatever holds them."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from ...data.pictures import NotOnePictureError
from ...data.rows import ID, IMAGE, SPLIT, LayoutError, Row, identifier, text, usual_spellings
from ...data.tables import Source, Table, open_tables, split_names
from .question import Question
from .task import Task

Value = TypeVar("Value")
MOST_REFERENCES = 200  # of one question, which no benchmark nears; a white-box attack runs the model on each


class RowTask(Task):
    has_ids = True  # False where an id column is an image's, and may repeat
    may_leave_out = True  # False where a row is part of an image's truth

    @abstractmethod
    def ask(self, table: Table, row: Row, image: str | int) -> Question: ...

    def read(self, *files: Source) -> Iterable[Question]:
        return self.read_tables([table for file in files for table in open_tables(file)])

    def read_tables(self, tables: Sequence[Table]) -> list[Question]:
        paths = Counter(table.path.resolve() for table in tables if table.path)
        if twice := [path for path, count in paths.items() if count > 1]:
            raise ValueError(f"{twice[0]} is given twice.")
        parts: dict[str, list[Question]] = {}
        for table, name in zip(tables, split_names(tables), strict=True):
            left_out = dict(self.left_out)
            with blame(table):
                found = list(self.read_table(table))
            if not found and self.left_out == left_out:
                raise LayoutError(f"{table} holds no questions")
            parts.setdefault(name, []).extend(found)
        if self.left_out and not any(parts.values()):
            raise LayoutError(f"{self._named}: every row has {' or '.join(self.left_out)}")
        spelled = usual_spellings(each.split for found in parts.values() for each in found)
        for found in parts.values():
            found[:] = (
                each if each.split == spelled[each.split] else replace(each, split=spelled[each.split])
                for each in found
            )
        # A file's categories are the splits, unless they recur in another file.
        recurring = Counter(split for found in parts.values() for split in {each.split for each in found})
        by_file = max(recurring.values(), default=0) > 1
        questions = [
            replace(each, split="/".join(filter(None, [name, each.split])))
            if name and (by_file or not each.split)
            else each
            for name, found in parts.items()
            for each in found
        ]
        return self.with_groups(questions)

    def with_groups(self, questions: list[Question]) -> list[Question]:
        """A last step, over the questions of all the files. By default each counts alone, under an id of its own."""
        for (_, repeated), count in Counter((each.split, each.id) for each in questions if each.id).items():
            if count > 1:
                raise ValueError(f"{self._named}: the id {repeated} is used {count} times.")
        return questions

    def read_table(self, table: Table) -> Iterable[Question]:
        questions, pictures_by_index = [], {}
        unpictured: Row | None = None
        for row in table.rows():
            with blame(table, row):
                try:
                    image = self.pictures.image_of(table, row)
                except NotOnePictureError as cause:
                    if not self.may_leave_out:
                        raise TypeError(f"it has {cause}") from cause
                    self.left_out[str(cause)] = self.left_out.get(str(cause), 0) + 1
                    unpictured = unpictured or row
                    continue
                own_id = optional_id(row, *ID) if self.has_ids else ""
                question = self.ask(table, row, image)
                check_references(question.references)
                questions.append(replace(question, split=self.split_of(row), id=own_id))
                if image in self.pictures and (index := optional_id(row, "index")):
                    pictures_by_index[index] = image
        if unpictured and not (questions or any(map(unpictured.has, IMAGE)) or unpictured.numbered(*IMAGE)):
            unpictured.need(*IMAGE)  # it is the column that is missing
        # VLMEvalKit stores a picture once, and its other rows give that row's index.
        return [
            replace(each, image=pictures_by_index[str(each.image)]) if str(each.image) in pictures_by_index else each
            for each in questions
        ]

    def split_of(self, row: Row) -> str:
        value = row.get(*SPLIT)
        return ", ".join(map(text, value)) if isinstance(value, list) else optional_id(row, *SPLIT)


@contextmanager
def blame(table: Table, row: Row | None = None) -> Iterator[None]:
    """Puts the file, and the row, in front of what is wrong with it."""
    try:
        yield
    except LayoutError as error:
        if str(error).startswith(str(table)):
            raise
        raise LayoutError(f"{table}, {error}") from error
    except TypeError as error:
        raise LayoutError(f"{table}, {row.place}: {error}" if row else f"{table}: {error}") from error


def check_references(references: Sized, owner: str = "it") -> None:
    if len(references) > MOST_REFERENCES:
        raise TypeError(
            f"{owner} has {len(references)} references, and one question can have at most {MOST_REFERENCES}"
        )


def optional_id(row: Row, *names: str) -> str:
    value = row.get(*names)
    return "" if value is None else identifier(value)


def by_id(table: Table, rows: Iterable[Row], column: str, value: Callable[[Row], Value]) -> dict[str, Value]:
    """Ids are compared as text, so "1" is 1."""
    found: dict[str, Value] = {}
    for row in rows:
        with blame(table, row):
            key = text(row.need(column))
            if key in found:
                raise TypeError(f"the {column} {key} is used twice")
            found[key] = value(row)
    return found


def has_fields(table: Table, *fields: str) -> bool:
    """Whether it is a publisher's JSON with these lists."""
    return isinstance(table.document, dict) and all(isinstance(table.document.get(each), list) for each in fields)
