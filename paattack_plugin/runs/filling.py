"""Filling an attack folder: read what is left to do, attack it, and write each result as it comes."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm.auto import tqdm

from ..files import printable
from ..images import ImageError, encode_png, nearest_levels, open_image, to_tensor
from . import shards
from .attack_batches import Attacked, Job
from .background import in_background
from .dataset import AdversarialDataset, Entry, has_room_for_suffix

AttackStream = Callable[[Iterable[Job]], Iterator[Attacked]]


@dataclass(frozen=True)
class Order:
    """One image for a folder to hold."""

    name: str
    path: Path
    size: tuple[int, int]
    inputs: Entry  # the part of its manifest entry that, with the folder's settings, decides the result
    label: Any = None
    prepare: Callable[[Image.Image], Image.Image] | None = None  # None: `path` is the clean file already

    @property
    def clean_file(self) -> Path | None:
        return None if self.prepare else self.path

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]


def fill(
    dataset: AdversarialDataset,
    orders: Sequence[Order],
    attack: AttackStream,
    title: str,
    is_listed: Callable[[str], bool] = lambda _: True,
) -> list[str]:
    """Every process does its share of the unfinished orders. Returns the names of those that could not be read."""
    failed: list[str] = []

    def write_manifest() -> None:
        dataset.write_manifest(lambda name: name not in failed and is_listed(name))

    try:
        by_size = sorted(orders, key=lambda order: order.size)
        mine = shards.my_share_of_unfinished(by_size, lambda o: dataset.is_done(o.name, o.inputs, o.clean_file))
        if mine:
            _attack_and_write(dataset, mine, attack, title, failed)
    except BaseException:
        if shards.is_leader():
            with suppress(OSError):  # a full disk must not hide the first error
                write_manifest()
        raise
    failed[:] = sorted(itertools.chain(*shards.gather(failed)))
    shards.on_leader(write_manifest)
    return failed


def encode_image(image: Image.Image) -> bytes:
    return encode_png(nearest_levels(to_tensor(image)))


def _attack_and_write(
    dataset: AdversarialDataset, orders: Sequence[Order], attack: AttackStream, title: str, failed: list[str]
) -> None:
    by_name = {order.name: order for order in orders}
    precision = {"precision": (dataset.settings() or {})["precision"]}  # unless the attack says what really ran

    def jobs() -> Iterator[Job]:
        for order, image in zip(orders, in_background(_read, orders, lambda order: order.pixels), strict=True):
            if isinstance(image, ImageError):
                failed.append(order.name)
                tqdm.write(f"Skipped {printable(image)}", file=sys.stderr)
                bar.update()
            else:  # prepared in this thread, as that may run the model's wrapper
                clean = order.prepare(image) if order.prepare else image
                yield Job(order.name, clean, order.inputs["source_sha256"], order.label)

    def write(done: Attacked) -> None:
        order = by_name[done.job.name]
        clean = order.clean_file or encode_image(done.job.image)
        dataset.add(order.name, clean, encode_png(done.levels), precision | done.row | order.inputs, done.trace)
        bar.update()

    with (
        tqdm(total=len(orders), desc=title, unit="image", disable=not shards.is_leader()) as bar,
        closing(jobs()) as reading,  # type: ignore[type-var]
        closing(attack(reading)) as attacking,  # type: ignore[type-var]
    ):
        list(in_background(write, attacking, lambda done: done.levels[0].numel()))


def _read(order: Order) -> Image.Image | ImageError:
    if not has_room_for_suffix(order.name):
        return ImageError(f"{order.path}: the name leaves no room for .png; shorten it.")
    try:
        return open_image(order.path)
    except ImageError as error:
        return error
