"""Seeded samples of guidance images. The first ones of a sorted data set are all of a few classes."""

import io
import itertools
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..files import errors_naming

T = TypeVar("T")
Picture = Image.Image | Tensor
Named = tuple[str, Picture]
STREAM_SPAN = 100  # a stream may be endless, so no more than this many times the sample's size is read


def sample(items: Sequence[T], limit: int, seed: int) -> list[T]:
    """At most `limit` items, at random but in order."""
    chosen = random.Random(seed).sample(range(len(items)), min(limit, len(items)))
    return [items[index] for index in sorted(chosen)]


def sampled_loader(loader: object, limit: int, seed: int) -> DataLoader | None:
    """A loader that reads only a sample of what `loader` would, or None if that must be read as a stream."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return None
    if not hasattr(loader.batch_sampler, "__len__"):
        return None
    with torch.random.fork_rng([]):  # a shuffling sampler draws from the global generator
        torch.default_generator.manual_seed(seed % 2**63)
        indices = sorted(itertools.chain.from_iterable(loader.batch_sampler))
    return DataLoader(
        loader.dataset,
        loader.batch_size or 1,
        sampler=sample(indices, limit, seed),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def sampled_stream(stream: Iterable[Named], limit: int, seed: int) -> Iterator[Named]:
    """Reservoir sampling, in the stream's order. The reservoir is a file, as the images may not fit in memory."""
    draw = random.Random(seed)
    slots: dict[int, tuple[int, str, int, int]] = {}  # position in the stream, name, offset, bytes
    with tempfile.TemporaryFile() as spool:
        for position, (name, picture) in enumerate(itertools.islice(stream, limit * STREAM_SPAN)):
            if (slot := position if position < limit else draw.randrange(position + 1)) >= limit:
                continue
            np.save(content := io.BytesIO(), np.asarray(picture))
            fits = slot in slots and slots[slot][3] >= content.tell()
            with errors_naming(tempfile.gettempdir()):
                offset = spool.seek(slots[slot][2]) if fits else spool.seek(0, io.SEEK_END)
                slots[slot] = position, name, offset, spool.write(content.getvalue())
        for _, name, offset, _ in sorted(slots.values()):
            spool.seek(offset)
            pixels = np.load(spool)
            yield name, Image.fromarray(pixels) if pixels.dtype == np.uint8 else torch.from_numpy(pixels)
