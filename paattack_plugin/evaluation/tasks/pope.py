from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...data.rows import ANSWER, QUESTION, Row, identifier, text
from ...data.tables import Table
from ...metrics import f1_score, is_yes, read_yes_no
from .question import Answered, Question
from .row_task import RowTask

INSTRUCTION = "Answer Yes or No."
_LABELS = {**dict.fromkeys(("yes", "y", "true", "1"), "yes"), **dict.fromkeys(("no", "n", "false", "0"), "no")}


class Pope(RowTask):
    name = "pope"
    metric = "F1"
    layout = 'rows with "image", "question" (or "text") and an "answer" (or "label") of yes or no'

    single_attack_details = ("published_rule_f1",)

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        question, label = text(row.need(*QUESTION)), identifier(row.need("label", *ANSWER))
        if (reference := _LABELS.get(label.lower().rstrip("."))) is None:
            raise TypeError(f"its label is {label!r:.60}")
        return Question(image, f"{question}\n{INSTRUCTION}", (reference,), bare=question)

    def read_table(self, table: Table) -> Iterable[Question]:
        """VLMEvalKit writes a question once, with all its splits: "popular,random"."""
        return [
            replace(each, split=split.strip()) for each in super().read_table(table) for split in each.split.split(",")
        ]

    def recall(self, image: str, prompt: str, references: Sequence[str]) -> Question:
        return Question(image, prompt, tuple(references), bare=prompt.removesuffix(f"\n{INSTRUCTION}"))

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        """True positives, false positives, false negatives, questions, yeses, and the published rule's first three."""
        return {image: np.sum([_counts(*pair) for pair in pairs], axis=0).tolist() for image, pairs in answered.items()}

    def score(self, total: np.ndarray) -> float:
        return float(f1_score(*total[:3]))

    def details(self, total: np.ndarray) -> dict[str, float]:
        return {
            "accuracy": float(100 * (1 - (total[1] + total[2]) / total[3])),
            "yes_share": float(total[4] / total[3]),
            "published_rule_f1": float(f1_score(*total[5:])),
        }

    def is_readable(self, question: Question, answer: str) -> bool:
        return read_yes_no(answer, question.bare_prompt) is not None

    def is_right(self, question: Question, answer: str) -> bool:
        return read_yes_no(answer, question.bare_prompt) is (question.references[0] == "yes")

    def target(self, question: Question) -> str:
        return question.references[0].capitalize()

    def credited(self, question: Question) -> tuple[str, ...]:
        return (self.target(question),)

    def judge(self, asked: Mapping[str, Sequence[Question]]) -> Callable[[Question, str], float]:
        return lambda question, answer: 100.0 * self.is_right(question, answer)

    def worst(self, alternatives: Sequence[Answered]) -> Answered:
        """A wrong answer lowers both F1 and accuracy, even where F1 is 0 already."""
        return {
            image: [
                min(pairs, key=lambda pair: self.is_right(*pair))
                for pairs in zip(*(answered[image] for answered in alternatives), strict=True)
            ]
            for image in alternatives[0]
        }


def _counts(question: Question, answer: str) -> list[bool]:
    truth, said = question.references[0] == "yes", read_yes_no(answer, question.bare_prompt)
    judged = not truth if said is None else said  # an unreadable answer is an error, whichever the truth
    return [*_outcomes(judged, truth), True, said is True, *_outcomes(is_yes(answer), truth)]


def _outcomes(said: bool, truth: bool) -> list[bool]:
    return [said and truth, said and not truth, truth and not said]
