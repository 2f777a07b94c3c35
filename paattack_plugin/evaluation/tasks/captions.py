import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ...data.rows import Row, as_list, text
from ...data.tables import Table, entries
from ...metrics import cider_by_image, final_answer
from ...metrics.cider import Cider
from .question import Answered, Question
from .row_task import RowTask, blame, by_id, check_references, has_fields

PROMPT = "Provide a short caption for this image."
_CAPTION = (
    *("caption", "captions", "references", "sentences", "answers", "answer", "text", "description", "comment"),
    *("reference", "sentence"),
)


class Captions(RowTask):
    name = "captions"
    metric = "CIDEr-D"
    layout = 'COCO\'s captions file, Karpathy\'s JSON (its test split), or rows with "image" and "caption"'
    max_new_tokens = 20
    broken_at = 10  # as in RobustVLM's evaluation
    has_ids = False

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        if not any(map(row.has, _CAPTION)) and not row.numbered(*_CAPTION):
            row.need("caption")
        texts = [
            text(Row.of(each, 0, row.place).need("raw", *_CAPTION) if isinstance(each, dict) else each)
            for cell in row.several(*_CAPTION)
            for each in _captions_in(cell)
        ]
        return Question(image, PROMPT, tuple(filter(None, texts)), bare="")

    def read_table(self, table: Table) -> Iterable[Question]:
        """One question an image, however many rows its captions take."""
        nested = has_fields(table, "images")
        merged: dict[tuple[str, str], Question] = {}
        for each in self._read_nested(table) if nested else super().read_table(table):
            if earlier := merged.get((each.split, str(each.image))):
                each = replace(each, references=earlier.references + each.references)
            check_references(each.references, f"the image {each.image}")
            merged[each.split, str(each.image)] = each
        if lacking := [each.image for each in merged.values() if not each.references]:
            raise TypeError(f"every caption of the image {lacking[0]} is empty")
        return merged.values()

    def _read_nested(self, table: Table) -> Iterator[Question]:
        images = entries(table.document, "images")
        if "annotations" not in table.document:
            for row in images:
                with blame(table, row):
                    if text(row.need("split")).lower() == "test":
                        yield self.ask(table, row, text(row.need("filename")))
            return
        names = by_id(table, images, "id", lambda row: text(row.need("file_name")))
        for row in entries(table.document, "annotations"):
            with blame(table, row):
                image = text(row.need("image_id"))
                yield self.ask(table, row, names.get(image, image))

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        """Scored once over the whole sample, so a bootstrap keeps its document frequencies."""
        captions = {image: self._caption(*pairs[0]) for image, pairs in answered.items()}
        references = {
            image: [text for question, _ in pairs for text in question.references] for image, pairs in answered.items()
        }
        return {image: [score, 1] for image, score in cider_by_image(captions, references).items()}

    def is_right(self, question: Question, answer: str) -> None:
        return None

    def judge(self, asked: Mapping[str, Sequence[Question]]) -> Callable[[Question, str], float]:
        corpus = [tuple(text for each in questions for text in each.references) for questions in asked.values()]
        pooled = {each: texts for questions, texts in zip(asked.values(), corpus, strict=True) for each in questions}
        score = Cider(corpus).score
        return lambda each, answer: score(self._caption(each, answer), pooled.get(each, each.references))

    def _caption(self, question: Question, answer: str) -> str:
        return final_answer(answer) if self.is_readable(question, answer) else ""

    def worst(self, alternatives: Sequence[Answered]) -> Answered:
        """The document frequencies come from the references alone, so each image can be judged by itself."""
        scored = [(answered, self.tally(answered)) for answered in alternatives]
        return {image: min(scored, key=lambda each: each[1][image])[0][image] for image in alternatives[0]}


def _captions_in(cell: object) -> list[object]:
    is_caption = isinstance(cell, str) and not re.match(r"\s*\[\s*['\"{\]]", cell)  # "[sic] a dog [sic]"
    return [cell] if is_caption or (many := as_list(cell)) is None else many
