import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import ClassVar

from ...data.rows import ANSWER, ID, QUESTION, LayoutError, Row, identifier, text
from ...data.tables import Table
from ...metrics import is_unreadable, matches_short_answer, normalize_answer, read_choice
from .option_lists import check_no_hidden_options, inline_options, listed_options, without_labels
from .question import Answered, Question, grouped
from .row_task import RowTask

INSTRUCTION = "Answer with the letter of the correct option."
_USUAL_OPTIONS = 4
_TURN = 1_000_000  # MMBench adds this to a question's index each time that it turns the options


class Choices(RowTask):
    name = "choices"
    metric = "accuracy"
    layout = 'rows with "image", "question", "answer" and, unless the question lists them, "choices" or "A", "B", ...'
    rules: ClassVar[Mapping[str, str]] = {"plain": metric, "circular": "circular accuracy"}

    _counts_from_zero = False

    def read_table(self, table: Table) -> Iterable[Question]:
        self._counts_from_zero = table.can_reread and _are_indices_from_zero(table.rows())
        return super().read_table(table)

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        question, answer = text(row.need(*QUESTION)), text(given := row.need(*ANSWER))
        placed = listed_options(row)
        listed = tuple(filter(None, placed))
        options = without_labels(listed) or inline_options(question)
        if not options:
            check_no_hidden_options(row, answer)
        if hint := row.get("hint"):
            question = f"Hint: {text(hint)}\n{question}"
        if listed:
            question = "\n".join([question, *map("{}. {}".format, ascii_uppercase, listed)])
        elif answer in list(ascii_uppercase[len(options) :]):
            options = ()  # the question's labels are too irregular to follow, so only the letter is scored
        if self._counts_from_zero:
            answer = ascii_uppercase[int(identifier(answer))]
        elif not (row.typed or answer in options):
            answer = identifier(answer if options else row.with_point(answer))
        may_be_index = bool(listed) and not (row.typed and isinstance(given, str))
        if listed != placed:
            answer = _without_gaps(_letter_of(answer, placed, may_be_index), placed)
        reference = _letter_of(answer, options, may_be_index) if options else answer
        if image == "image.png" and (table.is_keyed or _is_science_qa(row)):  # each lies in its question's folder
            image = f"{identifier(row.need(*ID))}/{image}"
        prompt = f"{question}\n{INSTRUCTION}" if listed else question
        return Question(image, prompt, (reference,), bare=question, options=options)

    def with_groups(self, questions: list[Question]) -> list[Question]:
        """A turn has the options of an earlier index in another order. Under the circular rule they count as one."""
        questions = super().with_groups(questions)
        if self.rule == "plain":
            return questions
        indices = [int(digits) if (digits := re.sub("[, ]", "", each.id)).isdecimal() else -1 for each in questions]
        firsts = {(each.split, index): each for each, index in zip(questions, indices, strict=True)}
        turned = {
            each: first
            for each, index in zip(questions, indices, strict=True)
            if index >= _TURN and (first := firsts.get((each.split, index % _TURN)))
        }
        if not (self.rule or any(each.options and {*each.options} == {*turned[each].options} for each in turned)):
            return questions
        if not turned:
            raise ValueError(f"{self._named} has no turns, which are rows whose index is another's plus {_TURN:,}.")
        for each, first in turned.items():
            if each.image != first.image:
                raise ValueError(
                    f"{self._named}: the index {each.id} turns the options of {first.id}, but has another image. "
                    "Give both the same one, or score each row alone with --rule plain."
                )
        return [replace(each, rule="circular", group=turned.get(each, each).id) for each in questions]

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        tallies: dict[str, list[float]] = {}
        for image, pairs in answered.items():
            right = [all(self.is_right(*pair) for pair in group) for group in grouped(pairs)]
            tallies[image] = [100 * sum(right), len(right)]
        return tallies

    def is_readable(self, question: Question, answer: str) -> bool:
        if question.options:
            return read_choice(answer, question.options, question.bare_prompt) is not None
        return not is_unreadable(answer) or self.is_right(question, answer)

    def is_right(self, question: Question, answer: str) -> bool:
        reference = question.references[0]
        if len(reference) != 1 or (index := ascii_uppercase.find(reference.upper())) < 0:
            return matches_short_answer(answer, reference, question.bare_prompt)
        # With a letter for its answer and no options, a question has them in its picture.
        options = question.options or [""] * max(index + 1, _USUAL_OPTIONS)
        return read_choice(answer, options, question.bare_prompt) == index

    def worst(self, alternatives: Sequence[Answered]) -> Answered:
        return self._lowest_each(alternatives, self.is_right)


def _is_science_qa(row: Row) -> bool:
    return row.has("lecture") and row.has("solution")


def _are_indices_from_zero(rows: Iterable[Row]) -> bool:
    """Every answer fits as an index, and the file is ScienceQA's, or one is 0 and not all could be an option's text."""
    has_zero = has_other = is_known = False
    for row in rows:
        try:
            answer, options = identifier(row.need(*ANSWER)), listed_options(row)
        except (TypeError, LayoutError):  # which reading the row reports, with its place
            continue
        if not (answer.isdecimal() and int(answer) < len(options)):
            return False
        has_zero, has_other = has_zero or answer == "0", has_other or answer not in options
        is_known = _is_science_qa(row)
    return is_known or (has_zero and has_other)


def _without_gaps(letter: str, placed: Sequence[str]) -> str:
    """The answer's letter once the blank options are gone."""
    index, gap = ascii_uppercase.index(letter), ascii_uppercase[placed.index("")]
    if not placed[index]:
        raise TypeError(f"its answer is the option {letter}, which is empty")
    if any(re.search(rf"\b[{gap}-{ascii_uppercase[len(placed) - 1]}]\b", option) for option in placed):
        raise TypeError(f"its option {gap} is empty, and another may refer to the options by their letters")
    return ascii_uppercase[sum(map(bool, placed[:index]))]


def _letter_of(answer: str, options: Sequence[str], may_be_index: bool) -> str:
    letters = ascii_uppercase[: len(options)]
    if (bare := answer.strip("()[].: ").upper()) and bare in list(letters):
        return bare
    if may_be_index and answer.isdecimal() and int(answer) <= len(options):
        doubt = "an index or an option's text" if answer in options else "an index from 0 or from 1"
        raise TypeError(f"the answer {answer} may be {doubt}; give the option's letter")
    for spelled in (str, normalize_answer):
        for letter, option in zip(letters, options, strict=True):
            if option and spelled(answer) in (spelled(option), spelled(f"{letter}. {option}")):
                return letter
    raise TypeError(f"the answer {answer!r:.60} is neither the letter nor the text of one of its choices")
