from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...metrics import vqa_accuracy
from .reading import read_json, text
from .task import Answered, Question, Task

INSTRUCTION = "Answer the question using a single word or phrase."


class Vqa(Task):
    name = "vqa"
    metric = "VQA accuracy"
    layout = "VQAv2's questions file and annotations file, or TextVQA's single file"

    def read(self, *files: Path) -> Iterator[Question]:
        contents = [read_json(file) for file in files]
        if len(contents) == 1:
            for entry in contents[0]["data"]:
                yield _question(entry, entry["answers"])
            return
        questions, annotations = (
            [entry for content in contents for entry in content.get(field, ())]
            for field in ("questions", "annotations")
        )
        answers = {entry["question_id"]: [answer["answer"] for answer in entry["answers"]] for entry in annotations}
        for entry in questions:
            if entry["question_id"] in answers:
                yield _question(entry, answers[entry["question_id"]])

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        return {
            image: [sum(vqa_accuracy(answer, question.references) for question, answer in pairs), len(pairs)]
            for image, pairs in answered.items()
        }


def _question(entry: dict[str, Any], answers: list[str]) -> Question:
    if not isinstance(answers, list) or len(answers) < 2:
        raise TypeError(f"the question {entry['question']!r} lacks its list of human answers")
    return Question(entry["image_id"], f"{text(entry['question'])}\n{INSTRUCTION}", tuple(map(text, answers)))
