"""How many photos and views go through an encoder together."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..execution.precision import is_out_of_memory, tokens_per_batch
from ..preprocessing.views import Layout

Item = TypeVar("Item")
Result = TypeVar("Result")

_PIXELS_PER_BATCH = 2**24  # full-size photos outweigh the encoder's activations


@dataclass
class BatchSize:
    device: torch.device
    chosen: int | None = None  # the user's number of views
    tokens_that_fit: int | None = None  # known once memory has run out

    def views(self, tokens: int) -> int:
        """How many views are encoded together, if each has so many tokens."""
        views = self.chosen or tokens_per_batch(self.device) // tokens
        return max(1, min(views, self.tokens_that_fit // tokens) if self.tokens_that_fit else views)

    def photos(self, layout: Layout) -> int:
        """How many such photos make a batch."""
        photos = self.views(layout.tokens) // layout.count
        return max(1, photos if self.chosen else min(photos, _PIXELS_PER_BATCH // layout.pixels))

    def run(
        self, work: Callable[[list[Item]], Result], items: Iterable[Item], layout_of: Callable[[Item], Layout]
    ) -> Iterator[Result]:
        """`work` on each batch of neighbours whose views are alike. When memory runs out, the batch is halved."""
        waiting: deque[Item] = deque()
        items = iter(items)
        while batch := self._next_batch(waiting, items, layout_of):
            try:
                result = work(batch)
            except RuntimeError as error:
                layout = layout_of(batch[0])
                tried = min(self.views(layout.tokens), len(batch) * layout.count)
                if tried == 1 or not is_out_of_memory(error):
                    raise
                self.tokens_that_fit = tried // 2 * layout.tokens
                waiting.extendleft(reversed(batch))
            else:
                yield result

    def _next_batch(
        self, waiting: deque[Item], items: Iterator[Item], layout_of: Callable[[Item], Layout]
    ) -> list[Item]:
        batch: list[Item] = []
        room, kind = 1, None
        while len(batch) < room:
            if not waiting:
                waiting.extend(itertools.islice(items, 1))
            if not waiting:
                break
            layout = layout_of(waiting[0])
            room = min(room, self.photos(layout)) if batch else self.photos(layout)
            if batch and (layout.kind != kind or len(batch) >= room):
                break
            kind = layout.kind
            batch.append(waiting.popleft())
        return batch
