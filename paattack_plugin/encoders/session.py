"""Running an Encoder: photos go through its defence, become views, and pass the tower a few at a time."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

from ..defences import drawn, uses_randomness
from ..execution.borrowing import plain_execution, replayed
from ..execution.precision import tuned_pass
from ..execution.sharding import is_sharded
from ..execution.taps import Forward, Uncut, input_of, runs_twice
from ..gradients import with_gradient
from ..photos import Photos, size_of, stacks_of
from ..preprocessing.framing import Size
from ..preprocessing.views import Layout, Views, share_matrix
from .batching import BatchSize
from .feeding import Feeder

if TYPE_CHECKING:
    from .encoder import Encoder

Read = Callable[[Forward, Views], Tensor]  # a row for each view
Recall = Callable[[Callable[[], Tensor]], Tensor]  # gives what the function would, perhaps from an earlier call


class Session:
    """`Encoder.session` makes one on borrowed weights. With no `dtype`, it runs the user's own, with their gradients.

    Photos of several sizes must be of one batch, as `batch_size.run` forms them. Rows are views, photo by photo.
    """

    def __init__(
        self, encoder: "Encoder", dtype: torch.dtype | None = None, rounded: bool = True, views: int | None = None
    ) -> None:
        self.encoder, self.model, self.tower, self.device = encoder, encoder.model, encoder.tower, encoder.device
        self.dtype = dtype
        self.feeder = Feeder(encoder, rounded)
        self.batch_size = BatchSize(self.device, views)
        # Of the path to the tokens. Where the encoder knows of nothing random, the first pass shows it.
        self.is_random: bool | None = False if dtype is None else encoder.is_random or None
        self._layer = encoder.feature_layer
        self._draw: int | None = None
        self._clean: tuple[Sequence[Tensor], Recall] | None = None
        self._wrapper_is_checked = encoder.wrapper is None

    def at_draw(self, seed: int) -> "Session":
        """This session, with the same random numbers in every reading."""
        session = copy.copy(self)
        session._draw, session._clean = seed, None
        return session

    def undefended(self) -> "Session":
        session = copy.copy(self)
        session.encoder, session._clean = self.encoder.with_defence(None), None
        return session

    @contextmanager
    def recalling(self, stacks: Sequence[Tensor], recall: Recall | None) -> Iterator[None]:
        """Inside, the `view_layers` of these very tensors come from `recall`."""
        self._clean = (stacks, recall) if recall else None
        try:
            yield
        finally:
            self._clean = None

    def tokens(self, photos: Photos) -> Tensor:
        return self.view_layers(photos)[:, 0].unflatten(0, (-1, self.layout(photos).count)).flatten(1, 2)

    def attention(self, photos: Photos, layer: int | None = None) -> Tensor:
        rows = self.read(self.views(photos), partial(self.tower.attention, layer=layer))
        return rows.unflatten(0, (-1, self.layout(photos).count)).flatten(1)

    def embedding(self, photos: Photos) -> Tensor:
        layout = self.layout(photos)
        return self.view_embeddings(photos)[layout.whole :: layout.count]

    def logits(self, photos: Photos) -> Tensor | None:
        wrapper = self.encoder.wrapper
        if wrapper is None and not self.tower.classifies:
            return None

        def read(_: Forward, views: Views) -> Any:
            output = (self.tower.owner if wrapper is None else wrapper.module)(views.pixels)
            return getattr(output, "logits", output)

        logits = self._pass(self.views(photos), read, 0)
        return logits if isinstance(logits, Tensor) and logits.ndim == 2 else None

    def layout(self, photos: Photos) -> Layout:
        return self.feeder.layout(size_of(stacks_of(photos)[0]))

    def grid(self, photos: Photos) -> Size | None:
        return self.layout(photos).grid

    @property
    def view_layers(self) -> "Reader":
        """Reads (views, layers, N, d): the tokens, then any inner features that the language model reads too."""
        return Reader(self, self._layers, self._clean)

    @property
    def view_embeddings(self) -> "Reader":
        return Reader(self, self._embeddings)

    @property
    def view_layers_and_embeddings(self) -> "Reader":
        """Both from one pass: a view's row is its flattened layers, then its embedding."""
        return Reader(self, self._layers_and_embeddings)

    def file_tokens(self, images: Sequence[Image.Image]) -> list[Tensor]:
        """Each 8-bit image's (N, d) tokens, through the real defence at one fixed draw, and the real preprocessing."""
        defence = self.encoder.defence
        return self._tokens_of([self.feeder.views_of_image(defence.on_image(i) if defence else i) for i in images])

    def whole_tokens(self, images: Sequence[Image.Image | Tensor]) -> list[Tensor]:
        """Each image's (N, d) tokens in its whole-image view, at the encoder's own size and with no defence."""
        feeder = replace(self.feeder, whole_only=not self.tower.reads_projector)
        each = [feeder.views(i[None]) if isinstance(i, Tensor) else feeder.views_of_image(i) for i in images]
        return self._tokens_of(each)

    def defended(self, photos: Photos) -> list[Tensor]:
        stacks = [stack.to(self.device) for stack in stacks_of(photos)]
        if self.encoder.defence is None:
            return stacks
        with self._drawing("defence"):
            return list(map(self.encoder.defence, stacks))

    def views(self, photos: Photos) -> Views:
        return Views.joined([self.feeder.views(stack) for stack in self.defended(photos)])

    def read(self, views: Views, read: Read) -> Tensor:
        parts = [self._pass(views.holding(views.pixels[rows]), read, rows.start) for rows in self._chunks(views)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def score(self, photos: Photos, read: Read, value: Callable[..., Tensor], targets: Sequence[Tensor]) -> Tensor:
        """Each photo's weighted mean over its views of `value(features, *targets)`; targets have a row a view.

        Only one chunk's activations are ever held: its gradient is taken at once, and rejoins the graph at the views.
        """
        views = self.views(photos)
        if len(chunks := self._chunks(views)) == 1 or not views.pixels.requires_grad:
            values = value(self.read(views, read), *targets)
        else:
            parts, gradients = [], []
            for rows in chunks:
                pixels = views.pixels[rows].detach().requires_grad_()
                part = value(self._pass(views.holding(pixels), read, rows.start), *(each[rows] for each in targets))
                if not part.requires_grad:  # which the loop reports
                    return part
                gradients.append(torch.autograd.grad(part.sum(), pixels)[0])
                parts.append(part.detach())
            values = with_gradient(torch.cat(parts), (views.pixels * torch.cat(gradients)).flatten(1).sum(1))
        if self.layout(photos).count == 1:
            return values
        shares = share_matrix(tuple(self.layout(s).shares for s in stacks_of(photos) for _ in s), values.device)
        return (values.view_as(shares) * shares).sum(1)

    def find_randomness(self, photos: Photos) -> None:
        """For an objective that reads nothing before its first step."""
        if self.is_random is None:
            self.view_layers(stacks_of(photos)[0][:1])

    def check_wrapper(self, photos: Tensor) -> None:
        """Once a session, since it runs the whole model."""

        def read(forward: Forward, views: Views) -> Tensor:
            if runs_twice(self.tower.stem, forward):
                raise ValueError(
                    f"{type(self.model).__name__} calls its vision transformer more than once, and only the first "
                    "call would be attacked. Give the tokens of all the calls to Encoder.custom."
                )
            return views.pixels

        if not self._wrapper_is_checked:
            self.read(self.feeder.views(photos[:1]), read)
            self._wrapper_is_checked = True

    def _drawing(self, part: object) -> AbstractContextManager[None]:
        """A context in which this part of the path gets its own numbers of the session's draw, if there is one."""
        return nullcontext() if self._draw is None else drawn(int.from_bytes(f"{self._draw} {part}".encode(), "big"))

    def _chunks(self, views: Views) -> list[slice]:
        size = len(views) if self.dtype is None else self.batch_size.views(views.tokens)
        return [slice(start, start + size) for start in range(0, len(views), size)]

    def _pass(self, views: Views, read: Read, first_row: int) -> Tensor:
        tower, wrapper = self.tower, self.encoder.wrapper
        forward = partial(tower.run, views) if wrapper is None else partial(wrapper.module, views.pixels)
        if self.dtype is None:
            with plain_execution(tower.module, tower.stem, None if wrapper is None else wrapper.module):
                return read(Uncut(forward) if is_sharded(self.model) else forward, views)
        features: list[Tensor] = []
        with self._drawing(first_row), tuned_pass(tower.blocks, views.pixels, self.dtype) as entry:
            if self.is_random is None:
                self.is_random = uses_randomness(lambda: features.append(read(forward, views)))
            else:
                features.append(read(forward, views))
            if tower.inner_blocks or tower.reads_projector:
                entry[:] = features
        return features[0]

    def _layers(self, forward: Forward, views: Views) -> Tensor:
        layers = self.tower.layers(forward, views, self._layer)
        if views.grid and (len(layers), layers.shape[2]) != (len(views), views.tokens):
            raise RuntimeError(
                f"Expected {views.grid[0]} x {views.grid[1]} patches for each of {len(views)} images, but the model "
                f"gave the shape {tuple(layers[:, 0].shape)}. Turn off whatever drops, merges or adds any, "
                "or supply the tokens with Encoder.custom."
            )
        return layers

    def _embeddings(self, forward: Forward, views: Views) -> Tensor:
        is_bare = self.encoder.wrapper is None
        return self.tower.embed(views if is_bare else views.holding(input_of(self.tower.stem, forward)))

    def _layers_and_embeddings(self, forward: Forward, views: Views) -> Tensor:
        with replayed(self.tower.blocks):
            embeddings = self._embeddings(forward, views)
            return torch.cat([self._layers(forward, views).flatten(1).float(), embeddings.float()], 1)

    def _tokens_of(self, images: Sequence[Views]) -> list[Tensor]:
        """Neighbours whose views are alike run together."""
        tokens: list[Tensor] = []
        for _, group in itertools.groupby(images, lambda views: (views.pixels.shape, views.grid or id(views))):
            alike = list(group)
            tokens += self.read(Views.joined(alike), self._layers)[:, 0].unflatten(0, (len(alike), -1)).flatten(1, 2)
        return tokens


@dataclass(frozen=True)
class Reader:
    """One kind of feature of [0, 1] photos."""

    session: Session
    read: Read
    known: tuple[Sequence[Tensor], Recall] | None = None

    def __call__(self, photos: Photos) -> Tensor:
        def read() -> Tensor:
            return self.session.read(self.session.views(photos), self.read)

        if self.known and [*map(id, self.known[0])] == [*map(id, stacks_of(photos))]:
            return self.known[1](read)
        return read()
