from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ...data.rows import ANSWER, QUESTION, Row, identifier, text
from ...data.tables import Table
from ...metrics import f1_score, is_yes, read_yes_no
from ...metrics.replies import cached
from .question import Answered, Question, grouped
from .row_task import RowTask
from .task import Scored

INSTRUCTION = "Answer Yes or No."
_LABELS = {**dict.fromkeys(("yes", "y", "true", "1"), "yes"), **dict.fromkeys(("no", "n", "false", "0"), "no")}
_MME_ENDING = "please answer yes or no."
# The columns of a tally. The outcomes are true positives, false positives and false negatives.
_OUTCOMES, _QUESTIONS, _YESES, _PUBLISHED_OUTCOMES, _PAIRS, _RIGHT_PAIRS = slice(3), 3, 4, slice(5, 8), 8, 9


class Pope(RowTask):
    """Questions of yes or no, under POPE's rule or MME's."""

    name = "pope"
    metric = "F1"
    layout = 'rows with "image", "question" (or "text") and an "answer" (or "label") of yes or no'
    rules: ClassVar[Mapping[str, str]] = {"f1": metric, "mme": "MME score"}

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

    def with_groups(self, questions: list[Question]) -> list[Question]:
        """MME asks two questions of an image. They share an id, or in VLMEvalKit's file follow each other."""
        uses = Counter((each.split, str(each.image), each.id) for each in questions)
        is_worded = all(each.bare_prompt.lower().endswith(_MME_ENDING) for each in questions)
        # A row that is there twice is no pair.
        may_share = all(each.id for each in questions) and len(set(questions)) == len(questions)
        share_ids = may_share and set(uses.values()) in ([{2}, {1, 2}] if self.rule or is_worded else [{2}])
        if not share_ids:
            super().with_groups(questions)
        by_image: dict[tuple[str, str, str], list[int]] = defaultdict(list)
        for place, each in enumerate(questions):
            by_image[each.split, str(each.image), each.id if share_ids else ""].append(place)
        odd = [image for (_, image, _), places in by_image.items() if len(places) % 2]
        if (self.rule or ("mme" if share_ids or (is_worded and not odd) else "f1")) == "f1":
            return questions
        if odd:
            raise ValueError(f"{self._named}: MME's rule needs pairs, and a question about {odd[0]} has no partner.")
        pair_of = {place: places[at - at % 2] for places in by_image.values() for at, place in enumerate(places)}
        return [replace(each, rule="mme", group=str(pair_of[place])) for place, each in enumerate(questions)]

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        tallies: dict[str, list[float]] = {}
        for image, pairs in answered.items():
            counts = [_counts(answer, each.bare_prompt, each.references[0] == "yes") for each, answer in pairs]
            groups = grouped(pairs) if pairs[0][0].rule == "mme" else ()
            right = [all(self.is_right(*pair) for pair in group) for group in groups]
            tallies[image] = [*map(sum, zip(*counts, strict=True)), len(right), sum(right)]
        return tallies

    def score(self, total: np.ndarray) -> float:
        if total[_PAIRS]:
            return _accuracy(total) + float(100 * total[_RIGHT_PAIRS] / total[_PAIRS])
        return float(f1_score(*total[_OUTCOMES].tolist()))

    def details(self, total: np.ndarray) -> dict[str, float]:
        details = {"accuracy": _accuracy(total), "yes_share": float(total[_YESES] / total[_QUESTIONS])}
        if total[_PAIRS]:
            return details | {"both_right": float(100 * total[_RIGHT_PAIRS] / total[_PAIRS])}
        return details | {"published_rule_f1": float(f1_score(*total[_PUBLISHED_OUTCOMES]))}

    def scored(self, answered: Answered) -> Scored:
        scored = super().scored(answered)
        if "both_right" in scored.details:  # papers give the sum over MME's categories
            parts = [Pope.scored(self, part).score for part in self.splits(answered).values()]
            scored.details["mme_total"] = sum(parts or [scored.score])
        return scored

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
        """A wrong answer lowers accuracy even where F1 is 0 already, or its pair is lost."""
        return self._lowest_each(alternatives, self.is_right)


def _accuracy(total: np.ndarray) -> float:
    return float(100 * (1 - total[_OUTCOMES][1:].sum() / total[_QUESTIONS]))


@cached
def _counts(answer: str, question: str, truth: bool) -> tuple[bool, ...]:
    said = read_yes_no(answer, question)
    judged = not truth if said is None else said  # an unreadable answer is an error, whichever the truth
    return *_outcomes(judged, truth), True, said is True, *_outcomes(is_yes(answer), truth)


def _outcomes(said: bool, truth: bool) -> list[bool]:
    return [said and truth, said and not truth, truth and not said]
