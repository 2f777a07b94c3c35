import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from ...data.rows import ANSWER, QUESTION, LayoutError, Row, as_list, column_key, text
from ...data.tables import Table, entries
from ...metrics import is_unreadable, normalize_answer, normalize_text_vqa, vqa_accuracy
from .question import Answered, Question
from .row_task import RowTask, blame, by_id, has_fields, optional_id

INSTRUCTION = "Answer the question using a single word or phrase."
TEXT_VQA = "textvqa"
_Answers = tuple[str, tuple[str, ...]]  # the image id, if given, and what people answered


class Vqa(RowTask):
    name = "vqa"
    metric = "VQA accuracy"
    layout = 'VQAv2\'s questions and annotations files, TextVQA\'s file, or rows with "image", "question" and "answers"'

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        question = text(row.need(*QUESTION))
        rule = TEXT_VQA if _is_text_vqa(table, row) else ""
        return Question(image, f"{question}\n{INSTRUCTION}", _answers(row), bare=question, rule=rule)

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
            notice = f"vqa: left out {len(alone)} entries that lack their question or their answers"
            print(f"{notice}, such as the question_id {min(alone)!r}.", file=sys.stderr)
        return super().read_tables(question_files)

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        return {
            image: [sum(self._accuracy(question, answer) for question, answer in pairs), len(pairs)]
            for image, pairs in answered.items()
        }

    def is_readable(self, question: Question, answer: str) -> bool:
        """People too answer "can't tell" or "$"."""
        given = normalize_answer(answer)
        return not is_unreadable(answer) or (bool(given) and given in map(normalize_answer, question.references))

    def target(self, question: Question) -> str:
        return Counter(question.references).most_common(1)[0][0]

    def credited(self, question: Question) -> tuple[str, ...]:
        commonest = [reference for reference, _ in Counter(question.references).most_common()]
        points = {reference: self._accuracy(question, reference) for reference in commonest}
        return tuple(sorted(filter(points.get, commonest), key=lambda each: -points[each])) or (commonest[0],)

    def _accuracy(self, question: Question, answer: str) -> float:
        normalize = normalize_text_vqa if question.rule == TEXT_VQA else normalize_answer
        return vqa_accuracy(answer, question.references, normalize) if self.is_readable(question, answer) else 0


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


def _answers(row: Row) -> tuple[str, ...]:
    given = row.numbered("answer") or row.need("answers", "references", *ANSWER)
    listed = as_list(given)
    if listed is None and row.column("answers", "references"):
        listed = re.split(r"[;|\n]", text(given))
        if len(listed) == 1 and len(re.findall(r",(?!\d{3})", listed[0])) > 1:
            raise TypeError(f'commas in {given!r:.60} may part answers or belong to one; write ["first", "second"]')
    texts = tuple(
        text(each.get("answer", each) if isinstance(each, dict) else each)
        for each in ([given] if listed is None else listed)
    )
    if not any(texts):
        raise TypeError("its answers are empty, as in a test split")
    return texts


def _is_text_vqa(table: Table, row: Row) -> bool:
    described = table.document.get("dataset_name", "") if isinstance(table.document, dict) else ""
    named = any(TEXT_VQA in column_key(name) for name in (table.path and table.path.stem, described))
    return named or has_fields(table, "data") or row.has("ocr_tokens") or row.has("image_classes")
