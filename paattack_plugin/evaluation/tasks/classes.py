from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ...data.rows import ANSWER, SPLIT, LayoutError, Row, class_spellings, column_key, identifier
from ...data.tables import LabelList, Source, Table, find_shards
from ...metrics.named_option import ClassReader
from .class_words import SYNSET, class_words, imagenet_info
from .question import Answered, Question
from .row_task import RowTask, optional_id

QUESTION = "What is the main subject of this image?"
_INSTRUCTION = "\nAnswer with one of these names: "
# ImageNet's classes that share a name. WordNet's glosses tell them apart too, but are longer than an answer may be.
_NAMESAKES = {
    "n02012849": ("crane", "crane bird"),
    "n03126707": ("crane", "construction crane"),
    "n03710637": ("maillot", "maillot tights"),
    "n03710721": ("maillot", "tank suit"),
    "n02113186": ("cardigan", "Cardigan Welsh corgi"),
    "n02963159": ("cardigan", "cardigan sweater"),
}
_LABEL = ("label", "class", "class_name", "label_name", "class_id", "fine_label", *ANSWER, "category")


class Classes(RowTask):
    name = "classes"
    metric = "accuracy"
    layout = 'a folder with a folder for each class, or rows with "image" and "label"'
    max_new_tokens = 20

    _has_imagenet_indices = False

    def read(self, *files: Source) -> Iterable[Question]:
        folders = [file for file in files if isinstance(file, Path) and file.is_dir() and not find_shards(file)]
        if not folders:
            return _with_classes(list(super().read(*files)), self._has_imagenet_indices)
        if len(files) > 1:
            raise ValueError(f"{folders[0]} holds a folder for each class, so give it alone.")
        self.folder = folders[0]
        return _with_classes(_read_folder(self.folder))

    def ask(self, table: Table, row: Row, image: str | int) -> Question:
        label = identifier(row.need(*_LABEL))
        names = table.class_names.get(column_key(row.column(*_LABEL)), ())
        if isinstance(table, LabelList) and "ILSVRC2012_" in str(image):
            self._has_imagenet_indices = True
        if label.startswith("-") and label[1:].isdecimal():
            raise TypeError(f"its label is {label}, as in a test split with no labels")
        if names and label.isdecimal():
            if int(label) >= len(names):
                raise TypeError(f"its label is {label}, and the file names {len(names)} classes")
            label = names[int(label)]
        return Question(image, "", (label,), options=names)

    def split_of(self, row: Row) -> str:
        return optional_id(row, *(name for name in SPLIT if name != row.column(*_LABEL)))

    def tally(self, answered: Answered) -> dict[str, list[float]]:
        return {
            image: [100 * sum(self.is_right(question, answer) for question, answer in pairs), len(pairs)]
            for image, pairs in answered.items()
        }

    def is_readable(self, question: Question, answer: str) -> bool:
        """A classifier may know more classes than these, and naming one of those is wrong but readable."""
        return super().is_readable(question, answer) or self._reader(question).read(answer) is not None

    def is_right(self, question: Question, answer: str) -> bool:
        return self._reader(question).read(answer) == question.references[0]

    def worst(self, alternatives: Sequence[Answered]) -> Answered:
        return self._lowest_each(alternatives, self.is_right)

    def _reader(self, question: Question) -> ClassReader:
        """The last one is kept, since even to hash 1,000 classes takes longer than to read an answer."""
        options, prompt, reader = getattr(self, "_last_reader", (None, None, None))
        if reader is None or options is not question.options or prompt != question.prompt:
            reader = _reader_of(question.options, question.prompt)
            self._last_reader = question.options, question.prompt, reader
        return reader


@lru_cache(maxsize=8)
def _reader_of(classes: tuple[str, ...], prompt: str) -> ClassReader:
    """The prompt has the classes in words, so scoring needs no library that knows them."""
    spoken = prompt.partition(_INSTRUCTION)[2].split("; ")
    # A name may hold a semicolon, as the crane's gloss does in the prompts that release 0.2 stored.
    return ClassReader(classes, spoken if len(spoken) == len(classes) else _spoken(classes, False))


def _spoken(classes: Sequence[str], are_imagenet_indices: bool) -> Sequence[str]:
    """No model that writes text knows a class by its WordNet id, or by its place in ImageNet."""
    with suppress(ValueError, IndexError):  # ids that are not ImageNet's may still be a classifier's labels
        ids = [
            imagenet_info().label_names()[int(each)] if are_imagenet_indices and each.isdecimal() else each
            for each in classes
        ]
        if all(map(SYNSET.match, ids)):
            namesakes = [_NAMESAKES.get(each[:9], ("", "")) for each in ids]
            counts = Counter(shared for shared, _ in namesakes)
            return [
                own if own and counts[shared] > 1 else words.partition(";")[0]  # a semicolon parts the list
                for (shared, own), words in zip(namesakes, class_words(ids), strict=True)
            ]
    return classes


def _read_folder(folder: Path) -> list[Question]:
    from ...images import find_images  # loads torch, which reading files does without

    names = find_images(folder)
    if loose := [name for name in names if "/" not in name]:
        raise LayoutError(f"{folder / loose[0]} is in no class's folder")
    # Empty folders count too, since a class's place in the list may be its place among a classifier's outputs.
    classes = _in_order(each.name for each in folder.iterdir() if each.is_dir() and not each.name.startswith("."))
    if linked := [name for name in classes if (folder / name).is_symlink()]:
        raise ValueError(f"{folder / linked[0]} is a link, and links to folders are not searched; link its files.")
    root = folder.absolute().as_posix()
    return [Question(f"{root}/{name}", "", (name.partition("/")[0],), options=classes) for name in names]


def _with_classes(questions: Sequence[Question], are_imagenet_indices: bool = False) -> list[Question]:
    """Every question offers the same classes: the list that came with them, or all their labels."""
    given = {id(question.options): question.options for question in questions}.values()
    if len(set(given)) > 1:
        raise TypeError("the files have different lists of classes")
    if not (classes := questions[0].options):
        spelled = class_spellings(question.references[0] for question in questions)
        questions = [replace(each, references=(spelled[each.references[0]],)) for each in questions]
        classes = _in_order(spelled.values())
    if len(classes) < 2:
        raise TypeError(f"every image has the class {classes[0]!r:.60}, so there is nothing to choose from")
    prompt = QUESTION + _INSTRUCTION + "; ".join(_spoken(classes, are_imagenet_indices))
    return [replace(question, prompt=prompt, bare=QUESTION, options=classes) for question in questions]


def _in_order(labels: Iterable[str]) -> tuple[str, ...]:
    distinct = sorted(set(labels))
    return tuple(sorted(distinct, key=int) if all(map(str.isdecimal, distinct)) else distinct)
