import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from ...data.rows import ANSWER, QUESTION, LayoutError, Row, as_list, is_blank, text
from ...data.tables import Table
from ...metrics import is_unreadable, matches_short_answer, normalize_answer, read_choice
from .question import Answered, Question
from .row_task import RowTask

INSTRUCTION = "Answer with the letter of the correct option."
_LABEL_STYLES = (r"\({}\)", r"\[{}\]", r"{}\.(?=\s)", r"{}\)", r"{}:")
_OWN_INSTRUCTION = re.compile(r"\s+(?:Please (?:answer|select|choose)|Answer (?:with|directly|the))\b.*")
_USUAL_OPTIONS = 4


class Choices(RowTask):
    name = "choices"
    metric = "accuracy"
    layout = 'rows with "image", "question", "answer" and, unless the question lists them, "choices" or "A", "B", ...'

    _counts_from_zero = False

    def read_table(self, table: Table) -> Iterable[Question]:
        self._counts_from_zero = table.can_reread and _are_indices_from_zero(table.rows())
        return super().read_table(table)

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        question, answer = text(row.need(*QUESTION)), row.need(*ANSWER)
        listed = _listed_options(row)
        options = _without_labels(listed) or _inline_options(question)
        if hint := row.get("hint"):
            question = f"Hint: {text(hint)}\n{question}"
        if listed:
            question = "\n".join([question, *map("{}. {}".format, ascii_uppercase, listed)])
        elif text(answer) in list(ascii_uppercase[len(options) :]):
            options = ()  # the question's labels are too irregular to follow, so only the letter is scored
        may_be_index = bool(listed) and not (row.typed and isinstance(answer, str))
        answer = ascii_uppercase[int(text(answer))] if self._counts_from_zero else answer
        reference = _letter_of(text(answer), options, may_be_index) if options else text(answer)
        prompt = f"{question}\n{INSTRUCTION}" if listed else question
        return Question(image, prompt, (reference,), bare=question, options=options)

    def recall(self, image: str, prompt: str, references: Sequence[str]) -> Question:
        options = _without_labels(_inline_options(prompt))
        named = read_choice(references[0], options)
        return Question(image, prompt, (references[0] if named is None else ascii_uppercase[named],), options=options)

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        return {
            image: [100 * sum(self.is_right(question, answer) for question, answer in pairs), len(pairs)]
            for image, pairs in answered.items()
        }

    def is_readable(self, question: Question, answer: str) -> bool:
        if question.options:
            return read_choice(answer, question.options) is not None
        return not is_unreadable(answer) or self.is_right(question, answer)

    def is_right(self, question: Question, answer: str) -> bool:
        reference = question.references[0]
        if not re.fullmatch("[A-Za-z]", reference):
            return matches_short_answer(answer, reference, question.bare_prompt)
        index = ascii_uppercase.index(reference.upper())
        # With a letter for its answer and no options, a question has them in its picture.
        return read_choice(answer, question.options or [""] * max(index + 1, _USUAL_OPTIONS)) == index


def _are_indices_from_zero(rows: Iterable[Row]) -> bool:
    """As in ScienceQA: every answer fits as an index, one is 0, and not all could be an option's text."""
    has_zero = has_other = False
    for row in rows:
        try:
            answer, options = text(row.need(*ANSWER)), _listed_options(row)
        except (TypeError, LayoutError):  # which reading the row reports, with its place
            return False
        if not (answer.isdecimal() and int(answer) < len(options)):
            return False
        has_zero, has_other = has_zero or answer == "0", has_other or answer not in options
    return has_zero and has_other


def _listed_options(row: Row) -> tuple[str, ...]:
    given = row.get("choices", "options")
    if isinstance(given, dict):
        row, given = Row.of(given, row.number, row.place), None
    if given is None:
        cells = [row.get(letter, f"option {letter}", f"choice {letter}") for letter in ascii_uppercase]
        listed = cells[: next((index for index, cell in enumerate(cells) if cell is None), None)]
        if (skipped := len(listed)) < 10 and any(cell is not None for cell in cells[skipped:10]):
            raise TypeError(f"its option {ascii_uppercase[skipped]} is empty, and a later one is not")
        listed = listed or row.numbered("option", "choice")
    elif (listed := as_list(given)) is None:  # type: ignore[assignment]
        raise TypeError(f'its choices {given!r:.60} are not a list; write them as ["first", "second"]')
    if len(listed) > len(ascii_uppercase) or any(map(is_blank, listed)):
        raise TypeError("it needs at most 26 choices, none of them empty")
    return tuple(map(text, listed))


def _without_labels(options: tuple[str, ...]) -> tuple[str, ...]:
    """Some files list "A. cat", "B. dog"."""
    found = [
        re.fullmatch(rf"\(?{letter}[.):] +(.+)", each, re.S)
        for letter, each in zip(ascii_uppercase, options, strict=False)
    ]
    return tuple(each[1] for each in found if each) if all(found) else options


def _inline_options(question: str) -> tuple[str, ...]:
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


def _letter_of(answer: str, options: Sequence[str], may_be_index: bool) -> str:
    letters = ascii_uppercase[: len(options)]
    if (bare := answer.strip("()[].: ").upper()) and bare in list(letters):
        return bare
    if may_be_index and answer.isdecimal() and int(answer) <= len(options):
        doubt = "an index or an option's text" if answer in options else "an index from 0 or from 1"
        raise TypeError(f"the answer {answer} may be {doubt}; give the option's letter")
    for spelled in (str, normalize_answer):
        for letter, option in zip(letters, options, strict=True):
            if spelled(answer) in (spelled(option), spelled(f"{letter}. {option}")):
                return letter
    raise TypeError(f"the answer {answer!r:.60} is neither the letter nor the text of one of its choices")
