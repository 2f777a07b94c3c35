"""Choosing the photos to evaluate, and keeping their clean images."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, ImageChops, ImageStat

from ..encoders import Encoder
from ..files import name_hash, write_bytes
from ..images import ImageError, content_hash, open_header, open_image
from ..prototypes import Prototypes
from ..runs.background import in_background
from ..runs.filling import encode_image
from ..runs.folder import source_names
from ..runs.shards import say
from ..runs.sources import clean_image, clean_sizes
from .store import Photo, QuestionSet, Store, TaskEntry, kind_of, paths
from .tasks import Task

_EXAMPLES = 3
_GREY = (128, 128, 128)
_SAME_LEVELS = 2


@dataclass
class Drawn:
    """The photos of one command."""

    questions: dict[str, QuestionSet] = field(default_factory=dict)  # by task
    tasks: dict[str, TaskEntry] = field(default_factory=dict)
    photos: dict[str, Photo] = field(default_factory=dict)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # of the clean images
    guidance: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


@dataclass
class History:
    """What earlier commands found out about the photos."""

    # They stay out, or a command with no prototypes would score other images than the attacks before it.
    guidance: set[str] = field(default_factory=set)
    # By SHA-256. A photo keeps the clean image that was attacked, as another library's may differ by a level.
    photos: dict[str, Photo] = field(default_factory=dict)
    screened: set[str] = field(default_factory=set)  # those known not to be among these prototypes' guidance images


class Candidates:
    """The annotated images that exist, in a folder or inside the annotations."""

    def __init__(self, images: Path | None, tasks: Sequence[Task], store: Store, limit: int | None, seed: int) -> None:
        self.tasks = tasks
        self._store = store
        self.limit = limit
        self._folder = images or next((task.folder for task in tasks if task.folder), None)
        self._extracted = store.root / paths.SOURCES
        is_used = self._folder is not None and any(task.needs_images for task in tasks)
        self._names = source_names(self._folder, store.root, paths.OUTPUTS) if self._folder and is_used else []
        self.matched = {task.name: task.match(self._names) for task in tasks}
        # In one order, tasks share images where they can, and a larger limit keeps a smaller one's.
        self._waiting = {task: sorted(names, key=lambda n: name_hash(seed, n)) for task, names in self.matched.items()}

    def check_sizes(self, keep_size: bool, max_side: int | None) -> None:
        """Refuse a photo that is too large before any model is loaded."""
        if any(len(task.pictures) for task in self.tasks):  # which are written into the folder to be measured
            self._store.claim()
        for task in self.tasks:
            self._sizes(task, self._waiting[task.name][: self.limit], keep_size, max_side)

    def draw(
        self,
        encoder: Encoder,
        prototypes: Sequence[Prototypes],
        history: History,
        keep_size: bool,
        max_side: int | None,
    ) -> Drawn:
        """Each task takes its first `limit` usable photos."""
        if not keep_size and any(each.boxes for task in self.tasks for each in task.questions):
            _check_frame_keeps_boxes(encoder)
        drawn = Drawn()

        def prepare(name: str, image: Image.Image) -> Image.Image | None:
            if name in history.guidance or _is_guidance(image, encoder, prototypes):
                return None
            kept = self._kept_before(name, history)
            return open_image(self._file(kept.pixels)) if kept else clean_image(image, encoder, keep_size, max_side)

        for task in self.tasks:
            waiting, chosen = iter(self._waiting[task.name]), list[str]()
            while batch := list(itertools.islice(waiting, self.limit and self.limit - len(chosen))):
                seen = {*drawn.photos, *drawn.guidance, *drawn.unreadable}
                sizes = self._sizes(task, [name for name in batch if name not in seen], keep_size, max_side)
                self._reuse_photos(drawn, sizes, history)
                self._add_photos(drawn, {n: size for n, size in sizes.items() if n not in drawn.photos}, prepare)
                chosen += filter(drawn.photos.__contains__, batch)
            if not chosen:
                raise ValueError(
                    f"No image is left to evaluate: {len(drawn.guidance)} were guidance images and "
                    f"{len(drawn.unreadable)} cannot be read. Build the prototypes from other images."
                )
            self._add_task(drawn, task, sorted(chosen))
        if drawn.guidance:
            say(f"Left out {len(drawn.guidance)} guidance images, such as {_examples(drawn.guidance)}.")
        return drawn

    def _path(self, name: str) -> Path:
        is_embedded = any(name in task.pictures for task in self.tasks)
        return (self._extracted if self._folder is None or is_embedded else self._folder) / name

    def _sizes(self, task: Task, names: list[str], keep_size: bool, max_side: int | None) -> dict[str, tuple[int, int]]:
        task.pictures.write(names, self._extracted)
        return clean_sizes({name: self._path(name) for name in names}, keep_size, max_side)

    def _kept_before(self, name: str, history: History) -> Photo | None:
        digests = self._store.digests
        photo = history.photos.get(digests.of(self._path(name)))
        return photo if photo and digests.of(self._file(photo.pixels)) == photo.file else None

    def _reuse_photos(self, drawn: Drawn, names: Iterable[str], history: History) -> None:
        """Those that need not even be decoded."""
        for name in (name for name in names if name not in history.guidance):
            if (photo := self._kept_before(name, history)) and photo.source in history.screened:
                with open_header(self._file(photo.pixels)) as header:
                    drawn.photos[name], drawn.sizes[name] = photo, header.size

    def _add_photos(
        self, drawn: Drawn, sizes: dict[str, tuple[int, int]], prepare: Callable[[str, Image.Image], Image.Image | None]
    ) -> None:
        def read(name: str) -> Image.Image | ImageError:
            try:
                return open_image(self._path(name))
            except ImageError as error:
                return error

        def usable() -> Iterator[tuple[str, Image.Image]]:
            images = in_background(read, sizes, lambda name: sizes[name][0] * sizes[name][1])
            for name, image in zip(sizes, images, strict=True):
                if isinstance(image, ImageError):
                    say(f"Skipped {image}")
                    drawn.unreadable.append(name)
                elif (clean := prepare(name, image)) is None:
                    drawn.guidance.append(name)
                else:
                    drawn.sizes[name] = clean.size
                    yield name, clean

        def keep(named: tuple[str, Image.Image]) -> tuple[str, Photo]:
            name, digests = named[0], self._store.digests
            pixels = self._keep(named[1])
            file = digests.of(self._file(pixels))
            return name, Photo(digests.of(self._path(name)), pixels, file, file)

        drawn.photos |= dict(in_background(keep, usable(), lambda named: named[1].width * named[1].height))

    def _keep(self, image: Image.Image) -> str:
        """Returns the image's key. A file that has those pixels stays, as another Pillow may write other bytes."""
        pixels = content_hash(image)[:32]
        try:
            if open_image(self._file(pixels)).tobytes() == image.tobytes():
                return pixels
        except ImageError:
            pass
        write_bytes(self._file(pixels), encode_image(image))
        return pixels

    def _file(self, pixels: str) -> Path:
        return self._store.root / self._store.clean(pixels).file

    def _add_task(self, drawn: Drawn, task: Task, names: Sequence[str]) -> None:
        matched, missing = self.matched[task.name], task.missing(self._names)
        asked, photos = ({name: source[name] for name in names} for source in (matched, drawn.photos))
        questions = QuestionSet(task.name, kind_of(task), task.max_new_tokens, asked, photos)  # type: ignore[arg-type]
        self._store.add_question_set(questions)
        first = min(names, key=lambda name: drawn.photos[name].file)
        used = (
            each.grey for run in self._store.runs() for each in run.tasks.values() if each.questions == questions.key
        )
        grey = next((each for each in used if each and self._file(each).is_file()), None)
        grey = grey or self._keep(Image.new("RGB", drawn.sizes[first], _GREY))
        drawn.questions[task.name] = questions
        drawn.tasks[task.name] = TaskEntry(questions.key, grey, task.digests(), missing, task.left_out)
        say(f"{task.name}: evaluating {len(names)} of the {len(matched)} images that have annotations.")
        for cause, count in task.left_out.items():
            say(f"{task.name}: left out {count} rows ({cause}).")
        if missing:
            say(f"{task.name}: {len(missing)} more annotated images were not found, such as {_examples(missing)}.")


def _is_guidance(image: Image.Image, encoder: Encoder, prototypes: Sequence[Prototypes]) -> bool:
    if not prototypes:
        return False
    # The guidance may have been this photo's crop. A model that is read after its projector has no one crop.
    views = [image] if encoder.tower.reads_projector else [image, encoder.frame(image)]
    return any(each.recognises(view) for each in prototypes for view in views)


def _check_frame_keeps_boxes(encoder: Encoder) -> None:
    """Boxes are relative to the photo's edges, so they survive a stretch but no crop or padding."""
    ramp = Image.linear_gradient("L").rotate(90).resize((600, 300)).convert("RGB")
    framed = encoder.frame(ramp)
    if ImageStat.Stat(ImageChops.difference(framed, ramp.resize(framed.size))).mean[0] > _SAME_LEVELS:
        raise ValueError("--no-keep-size crops or pads this model's photos, which moves the boxes; keep their size.")


def _examples(names: Sequence[str]) -> str:
    return ", ".join(names[:_EXAMPLES])
