import re
from collections.abc import Iterator
from pathlib import Path
from string import ascii_uppercase

from ...metrics import matches_choice
from .reading import read_json_lines, text
from .task import Answered, Question, Task

INSTRUCTION = "Answer with the letter of the correct option."
_OPTION = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s+(.+?)(?=\s\(?[A-Z][.):]\s|$)", re.MULTILINE)


class Choices(Task):
    name = "choices"
    metric = "accuracy"
    layout = 'JSON Lines with "image", "question", "answer" and, unless the question lists them, "choices"'

    def read(self, *files: Path) -> Iterator[Question]:
        for entry in (entry for file in files for entry in read_json_lines(file)):
            prompt, answer = text(entry["question"]), text(entry["answer"])
            if listed := entry.get("choices") or entry.get("options"):
                if not isinstance(listed, list):
                    raise TypeError(f"the choices of {prompt!r} are not a list")
                options = dict(zip(ascii_uppercase, map(text, listed), strict=False))
                prompt = "\n".join([prompt, *(f"{key}. {option}" for key, option in options.items()), INSTRUCTION])
                answer = _letter_of(answer, options)
            yield Question(text(entry["image"]), prompt, (answer,))

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        return {
            image: [100 * sum(_is_right(question, answer) for question, answer in pairs), len(pairs)]
            for image, pairs in answered.items()
        }


def _letter_of(answer: str, options: dict[str, str]) -> str:
    for letter in (answer.upper(), *(letter for letter, option in options.items() if option == answer)):
        if letter in options:
            return letter
    raise TypeError(f"the answer {answer!r} is neither the letter nor the text of one of its choices")


def _is_right(question: Question, answer: str) -> bool:
    reference = question.references[0]
    options = dict(_OPTION.findall(question.prompt))
    if re.fullmatch("[A-Za-z]", reference):
        reference = reference.upper()
        options.setdefault(reference, "")
    return matches_choice(answer, reference, options)
