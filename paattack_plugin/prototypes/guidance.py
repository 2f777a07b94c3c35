"""Guidance images, from whatever holds them, streamed through the encoder."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from ..checks import check_batch, check_pixel_range
from ..encoders import Session
from ..images import as_viewed, content_hash, find_images, nearest_levels, open_image, to_pillow
from ..photos import size_of
from ..preprocessing.views import Layout
from .sampling import Named, sample, sampled_loader, sampled_stream
from .signatures import signature

_IMAGE = (str, os.PathLike, Image.Image)


@dataclass(frozen=True)
class Encoded:
    name: str
    content_hash: str
    signature: str
    features: np.ndarray  # (N, d), or (d,) when pooled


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
    loader = sampled_loader(images, limit, seed)
    singles = itertools.chain.from_iterable(map(_images_in, images if loader is None else loader))
    named = itertools.starmap(_named, enumerate(singles))
    return sampled_stream(named, limit, seed) if loader is None else itertools.islice(named, limit), None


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


def encode(session: Session, images: Iterable[Named], on_image: Callable[[], object]) -> Iterator[Encoded]:
    """Each image's whole view, with no defence."""
    tower = session.tower
    tower.check_attackable(session.undefended().view_layers)  # now, not after hours of encoding

    def layout_of(named: Named) -> Layout:
        picture = named[1]
        size = size_of(picture) if isinstance(picture, Tensor) else (picture.height, picture.width)
        if tower.size is None:
            return session.feeder.layout(size)
        return Layout((1.0,), 0, None, math.prod(tower.grid(tower.size)), math.prod(size), tower.size)

    def encode_batch(batch: list[Named]) -> list[Encoded]:
        done = []
        for (name, picture), tokens in zip(batch, session.whole_tokens([each for _, each in batch]), strict=True):
            image = to_pillow(nearest_levels(picture)) if isinstance(picture, Tensor) else picture
            features = F.normalize(tokens.float(), dim=-1).mean(0) if tower.size is None else tokens.float()
            done.append(Encoded(name, content_hash(image), signature(image), features.cpu().numpy()))
        return done

    for encoded in itertools.chain.from_iterable(session.batch_size.run(encode_batch, images, layout_of)):
        on_image()
        yield encoded
