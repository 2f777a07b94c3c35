"""answers.jsonl: every prompt and answer behind a sample's figures, the clean ones first."""

import json
from collections.abc import Iterator

from .answer_sets import AnswerSet, Block


def transcript(block: Block) -> Iterator[str]:
    yield from _lines(block, block.clean, {"attack": "clean", "eps": 0.0, "label": "clean", "attacked": None})
    for each in sorted(block.attacked, key=lambda each: each.figure.folder.eps):
        folder = each.figure.folder
        label = {"attack": folder.name, "eps": folder.eps, "label": each.label, "attacked": each.model}
        yield from _lines(block, each.answers, label)


def _lines(block: Block, answers: AnswerSet, label: dict) -> Iterator[str]:
    task, texts = block.task, block.texts(answers)
    for draw in block.victim.scoring_draws:
        start = json.dumps({**block.names, **label, "task": task.name, "draw": draw})[:-1]
        asked = zip(block.questions, answers.images, answers.draws[draw], texts[draw], strict=True)
        for (image, question), shown, answer, text in asked:
            line = {
                "image": image,
                "file": shown.file,
                "prompt": answer.prompt,
                "answer": answer.text,
                "references": question.references,
                "split": question.split,
                "readable": task.is_readable(question, text),
                "correct": task.is_right(question, text),
            }
            yield f"{start}, {json.dumps(line)[1:]}\n"
