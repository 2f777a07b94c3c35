"""Guidance images, from whatever holds them, streamed through the encoder."""

import itertools
import os
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from ..checks import check_batch, check_pixel_range
from ..encoders import Encoder
from ..execution.borrowing import module_modes
from ..images import as_viewed, content_hash, find_images, nearest_levels, open_image, to_pillow, to_tensor

T = TypeVar("T")
Named = tuple[str, Image.Image | Tensor]
_IMAGE = (str, os.PathLike, Image.Image)


@dataclass(frozen=True)
class Encoded:
    name: str
    content_hash: str
    features: np.ndarray  # (N, d), or (d,) when pooled


def sample(items: Sequence[T], limit: int, seed: int) -> list[T]:
    """At most `limit` items, at random but in order. The first ones may all be of one class."""
    chosen = random.Random(seed).sample(range(len(items)), min(limit, len(items)))
    return [items[index] for index in sorted(chosen)]


def named_images(images: Any, limit: int, seed: int) -> tuple[Iterator[Named], int | None]:
    """The images, read only as they are needed, and their number if that is known."""
    if isinstance(images, str | os.PathLike):
        names = sample(find_images(images), limit, seed)
        return ((name, open_image(Path(images, name))) for name in names), len(names)
    if isinstance(images, Tensor):
        check_batch(images)
    indexed = isinstance(images, Sized) and hasattr(images, "__getitem__")
    if indexed and not isinstance(images, IterableDataset):
        indices = sample(range(len(images)), limit, seed)
        items, count = (images[index] for index in indices), len(indices)
        if not indices or len(_images_in(images[indices[0]])) == 1:  # else a list of batches
            return (_named(index, _images_in(item)[0]) for index, item in zip(indices, items, strict=True)), count
    singles = itertools.chain.from_iterable(map(_images_in, images))
    return itertools.starmap(_named, enumerate(itertools.islice(singles, limit))), None


def image_of(item: Any) -> Any:
    """The image or batch in what a Dataset or DataLoader yields."""
    if isinstance(item, Mapping):
        if key := next((key for key in ("image", "images", "img", "pixel_values") if key in item), None):
            return item[key]
        raise ValueError(f'Expected an "image" among the keys {list(item)}; yield images or (image, label).')
    return item[0] if isinstance(item, tuple | list) else item


def _images_in(item: Any) -> Sequence[Any]:
    """Loaders batch images as one tensor, or as a list where they cannot be stacked, with labels or not."""
    if isinstance(item, list) and all(isinstance(each, _IMAGE) or getattr(each, "ndim", 0) == 3 for each in item):
        return item
    images = image_of(item)
    return images if isinstance(images, tuple | list) or getattr(images, "ndim", 3) == 4 else [images]


def _named(index: int, image: Any) -> Named:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image), open_image(image)
    if isinstance(image, Image.Image):
        return f"#{index}", as_viewed(image)
    check_batch(image[None] if isinstance(image, Tensor) else image)
    check_pixel_range(image, "Guidance images must not be normalised; the encoder does that.")
    return f"#{index}", image.detach().float().cpu()


def encode(
    encoder: Encoder,
    images: Iterable[Named],
    precision: str,
    batch_size: int | None,
    on_image: Callable[[], object] = lambda: None,
) -> Generator[Encoded, None, None]:
    """Close the generator when done with it: until then the model is on the tuned path."""
    framed = ((name, *_hash_and_frame(encoder, image)) for name, image in images)
    with module_modes(encoder.model), encoder.tuned(precision) as tuned:
        for shape, group in itertools.groupby(framed, lambda item: item[2].shape):
            size = batch_size or tuned.batch_size(torch.empty(0, *shape))
            while batch := list(itertools.islice(group, size)):
                names, hashes, pixels = zip(*batch, strict=True)
                tokens = tuned.tokens(torch.stack(pixels)).float()
                features = F.normalize(tokens, dim=-1).mean(1) if encoder.tower.size is None else tokens
                for encoded in map(Encoded, names, hashes, features.cpu().numpy()):
                    on_image()
                    yield encoded


def _hash_and_frame(encoder: Encoder, image: Image.Image | Tensor) -> tuple[str, Tensor]:
    if isinstance(image, Tensor):  # the encoder frames it, exactly as it will in the attack
        return content_hash(to_pillow(nearest_levels(image))), image
    return content_hash(image), to_tensor(encoder.frame(image))
