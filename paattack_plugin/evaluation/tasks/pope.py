from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...metrics import f1_score, is_yes
from .reading import read_json_lines, text
from .task import Answered, Question, Task

INSTRUCTION = "Answer Yes or No."


class Pope(Task):
    name = "pope"
    metric = "F1"
    layout = 'JSON Lines with "image", "text" and a "label" of yes or no'

    def read(self, *files: Path) -> Iterator[Question]:
        for entry in (entry for file in files for entry in read_json_lines(file)):
            if (label := text(entry["label"]).lower()) not in ("yes", "no"):
                raise TypeError(f"a label is {entry['label']!r}")
            yield Question(text(entry["image"]), f"{text(entry['text'])}\n{INSTRUCTION}", (label,))

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        """True positives, false positives, false negatives and questions."""
        rows: dict[str, list[float]] = {}
        for image, pairs in answered.items():
            outcomes = Counter((is_yes(answer), question.references[0]) for question, answer in pairs)
            rows[image] = [outcomes[True, "yes"], outcomes[True, "no"], outcomes[False, "yes"], len(pairs)]
        return rows

    def score(self, total: np.ndarray) -> float:
        return float(f1_score(*total[:3]))

    def details(self, total: np.ndarray) -> dict[str, float]:
        return {"yes_share": float((total[0] + total[1]) / total[3])}
