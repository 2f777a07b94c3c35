import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

from ... import metrics
from ...data.rows import ANSWER, QUESTION, LayoutError, Row, as_list, column_key, identifier, text
from ...data.tables import Table, entries
from ...metrics import final_answer, is_unreadable, normalize_answer
from ...metrics.replies import cached
from .question import Answered, Question
from .row_task import RowTask, blame, by_id, has_fields, optional_id

INSTRUCTION = "Answer the question using a single word or phrase."
_Answers = tuple[str, tuple[str, ...]]  # the image id, if given, and what people answered
_PLURALS = ("answers", "references")
_SCORERS: dict[str, Callable[[str, Sequence[str]], float]] = {
    "": metrics.vqa_accuracy,
    "textvqa": partial(metrics.vqa_accuracy, normalize=metrics.normalize_text_vqa),
    "exact": metrics.exact_match,
    "relaxed": metrics.relaxed_accuracy,
    "anls": metrics.anls,
}
# By rule: the columns that only its benchmark has.
_TELLING_COLUMNS = {
    "anls": ("doc_id", "ucsf_document_id"),
    "relaxed": ("human_or_machine",),
    "exact": ("full_answer", "is_balanced"),
    "textvqa": ("ocr_tokens", "image_classes"),
}


class Vqa(RowTask):
    name = "vqa"
    metric = "VQA accuracy"
    layout = 'VQAv2\'s questions and annotations files, TextVQA\'s file, or rows with "image", "question" and "answers"'
    rules: ClassVar[Mapping[str, str]] = {
        "vqa": metric,
        "textvqa": "TextVQA accuracy",
        "exact": "exact match",
        "relaxed": "relaxed accuracy",
        "anls": "ANLS",
    }

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        question, rule = text(row.need(*QUESTION)), self.rule or _rule_of(table, row)
        prompt = f"{question}\n{INSTRUCTION}"
        return Question(image, prompt, _answers(row, rule), bare=question, rule="" if rule == "vqa" else rule)

    def read_tables(self, tables: Sequence[Table]) -> list[Question]:
        """VQAv2 keeps its answers in a file of their own."""
        answer_files = [table for table in tables if has_fields(table, "annotations") and not _has_questions(table)]
        question_files = [table for table in tables if table not in answer_files]
        if answer_files and not any(has_fields(table, "questions") for table in question_files):
            raise LayoutError(f"{answer_files[0]} holds answers, and its file of questions is not given")
        answers: dict[str, _Answers] = {}
        for table in [*answer_files, *(each for each in tables if has_fields(each, "questions", "annotations"))]:
            found = by_id(table, entries(table.document, "annotations"), "question_id", _image_and_answers)
            if twice := found.keys() & answers.keys():
                raise LayoutError(f"{table}: the question_id {min(twice)} is in another file too")
            answers |= found
        asked: set[str] = set()
        for table in question_files:
            if answers and has_fields(table, "questions"):
                rows = by_id(table, table.rows(), "question_id", lambda row: row)
                table.entries = list(_with_answers(table, rows, answers))
                asked |= rows.keys()
        if alone := asked ^ answers.keys():  # either file may be a subset of the other
            self.left_out["a question without its answers, or answers without their question"] = len(alone)
        return super().read_tables(question_files)

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        return {image: [sum([self._points(*pair) for pair in pairs]), len(pairs)] for image, pairs in answered.items()}

    def is_readable(self, question: Question, answer: str) -> bool:
        return _is_readable(answer, question.references)

    def is_right(self, question: Question, answer: str) -> bool:
        return self._points(question, answer) > 0

    def target(self, question: Question) -> str:
        return Counter(question.references).most_common(1)[0][0]

    def credited(self, question: Question) -> tuple[str, ...]:
        commonest = [reference for reference, _ in Counter(question.references).most_common()]
        points = {reference: self._points(question, reference) for reference in commonest}
        return tuple(sorted(filter(points.get, commonest), key=lambda each: -points[each])) or (commonest[0],)

    def worst(self, alternatives: Sequence[Answered]) -> Answered:
        return self._lowest_each(alternatives, self._points)

    def _points(self, question: Question, answer: str) -> float:
        return _points(answer, question.references, question.rule)


@cached
def _points(answer: str, references: tuple[str, ...], rule: str) -> float:
    """A reference such as "1. FC Köln" only looks as if it had an opening, so the answer also counts as written."""
    if not _is_readable(answer, references):
        return 0.0
    return max(_SCORERS[rule](each, references) for each in {answer, final_answer(answer) or answer})


def _is_readable(answer: str, references: Sequence[str]) -> bool:
    """People too answer "can't tell" or "$"."""
    if not is_unreadable(answer):
        return True
    given = {normalize_answer(answer), normalize_answer(final_answer(answer))} - {""}
    return not given.isdisjoint(map(normalize_answer, references))


def _has_questions(table: Table) -> bool:
    first = next(table.rows(), None)
    return has_fields(table, "questions") or bool(first and first.column(*QUESTION))


def _image_and_answers(row: Row) -> _Answers:
    return optional_id(row, "image_id"), _answers(row)


def _with_answers(table: Table, rows: dict[str, Row], answers: dict[str, _Answers]) -> Iterator[dict[str, object]]:
    for key, row in rows.items():
        if key in answers:
            image, texts = answers[key]
            with blame(table, row):
                if image and optional_id(row, "image_id") not in ("", image):
                    raise TypeError(f"the question_id {key} is about another image in the annotations")
            yield {**row.cells, "answers": texts}


def _answers(row: Row, rule: str = "vqa") -> tuple[str, ...]:
    names = (*_PLURALS, *ANSWER, "reference")
    cells, is_plural = row.several(*names) or [row.need(*names)], row.column(*names) in _PLURALS
    texts = tuple(answer for cell in cells for answer in _answers_in(cell, is_plural and len(cells) == 1, row, rule))
    if not any(texts):
        raise TypeError("its answers are empty, as in a test split")
    return texts


def _answers_in(cell: object, is_plural: bool, row: Row, rule: str) -> list[str]:
    is_one = rule == "relaxed" and isinstance(cell, str) and not re.match(r"\s*\[\s*['\"]", cell)  # "[2014, 2016]"
    if not is_one and (listed := as_list(cell)) is not None:
        return [text(each.get("answer", each) if isinstance(each, dict) else each) for each in listed]
    parts = re.split(r"[;|\n]", text(cell)) if is_plural else [cell]
    if is_plural and len(parts) == 1 and len(re.findall(r",(?!\d{3})", text(cell))) > 1:
        raise TypeError(f'commas in {cell!r:.60} may part answers or belong to one; write ["first", "second"]')
    if isinstance(cell, str) and not row.typed:
        # Text in the picture is copied with its comma, and in a list the comma may part two answers.
        parts = [row.with_point(text(each), is_plural or rule in ("anls", "textvqa")) for each in parts]
        if rule == "relaxed":  # with any delimiter, since a chart's 12,5 can only be a number
            parts = [re.sub(r"^(-?\d+),(\d\d?%?)$", r"\1.\2", text(each)) for each in parts]
    # A spreadsheet saves a count as 2.0. Under ANLS a number is text to be copied.
    spelled = text if row.typed or rule == "anls" else identifier
    return [spelled(each.get("answer", each) if isinstance(each, dict) else each) for each in parts]


def _rule_of(table: Table, row: Row) -> str:
    """By what the file holds, and never by its name."""
    described = column_key(table.document.get("dataset_name", "")) if isinstance(table.document, dict) else ""
    if "docvqa" in described or "infographic" in described:
        return "anls"
    for rule, columns in _TELLING_COLUMNS.items():
        if any(map(row.has, columns)):
            return rule
    if (row.has("img_name") and row.has("query")) or row.get("type") in ("human_test", "augmented_test"):
        return "relaxed"
    if table.is_keyed and row.has("image_id"):
        return "exact"
    return "textvqa" if "textvqa" in described or has_fields(table, "data") else "vqa"
