from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ...metrics import cider_by_image
from .reading import read_json, text
from .task import Answered, Question, Task

PROMPT = "Provide a short caption for this image."


class Captions(Task):
    name = "captions"
    metric = "CIDEr-D"
    layout = "COCO's captions file, or Karpathy's JSON (its test split is used)"
    max_new_tokens = 20

    def read(self, *files: Path) -> Iterator[Question]:
        for content in map(read_json, files):
            references = defaultdict(list)
            if "annotations" in content:
                names = {image["id"]: image["file_name"] for image in content["images"]}
                for annotation in content["annotations"]:
                    image = names.get(annotation["image_id"], annotation["image_id"])
                    references[image].append(text(annotation["caption"]))
            else:
                for image in content["images"]:
                    if image["split"] == "test":
                        references[image["filename"]] += [text(sentence["raw"]) for sentence in image["sentences"]]
            yield from (Question(image, PROMPT, tuple(texts)) for image, texts in references.items() if texts)

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        """Scored once over the whole sample, so a bootstrap keeps its document frequencies."""
        captions = {image: pairs[0][1] for image, pairs in answered.items()}
        references = {
            image: [text for question, _ in pairs for text in question.references] for image, pairs in answered.items()
        }
        return {image: [score, 1] for image, score in cider_by_image(captions, references).items()}
