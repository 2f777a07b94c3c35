"""What a model family has to say about its vision transformer."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..checks import check_count
from ..execution.attention import class_attention
from ..execution.soundness import check_gradients_pass
from ..execution.taps import Forward, input_of, outputs_of
from ..preprocessing.framing import Framing, Size
from ..preprocessing.normalization import Normalization
from ..preprocessing.pipeline import FramingPipeline, Inputs, Pipeline
from ..preprocessing.views import Views

_ACTIVATIONS = re.compile("quickgelu|gelu|silu|relu")  # within a class's name, which varies between libraries


class Tower(ABC):
    """One ViT inside a user's model. Properties read the live modules, so edits to the model count.

    `forward` runs the user's model on `views`.
    """

    kind: str  # stored in prototype files, so it never changes
    has_class_token = True
    default_layer: int | None = None  # None: the tower's own output
    reads_projector = False  # its tokens are those after the projector
    is_openai_style_clip = False  # the authors' code reads such a tower before its final norm
    processor: Any = None  # transformers' image processor or whole processor

    def __init__(self, module: Any, owner: Any = None) -> None:
        self.module = module
        self.owner = module if owner is None else owner  # the classifier, CLIP or language model around it

    @property
    @abstractmethod
    def stem(self) -> nn.Module:
        """The module that receives the pixels."""

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]: ...

    @property
    @abstractmethod
    def final_norm(self) -> nn.Module | None:
        """The module whose output is the tower's own tokens, if that is not the last block."""

    @property
    @abstractmethod
    def size(self) -> Size | None:
        """The input size, or None where the token count follows the image."""

    @property
    @abstractmethod
    def normalization(self) -> Normalization | None:
        """From the model's own configuration; never a guess."""

    @abstractmethod
    def pipeline(self, normalization: Normalization, rounded: bool) -> Pipeline:
        """The model's own preprocessing. `rounded`: the photos will reach it as 8-bit images."""

    @abstractmethod
    def preprocessing(self) -> dict[str, Any]:
        """The settings of `pipeline`, as JSON values."""

    @abstractmethod
    def embed(self, views: Views) -> Tensor:
        """Each view's class or pooled embedding."""

    def use_processor(self, processor: Any) -> None:
        raise ValueError(f'A {self.kind} has no transformers processor; its own preprocessing is processor="stock".')

    def takes(self, size: Size) -> bool:
        """Whether users feed the model a tensor of this size as it is."""
        return size == self.size

    def views(self, prepare: Callable[[Any], Inputs], photos: Any) -> Views:
        """`prepare` takes any slice of `photos`."""
        pixels = prepare(photos)["pixel_values"]
        size = (pixels.shape[-2], pixels.shape[-1])
        return Views(pixels.reshape(-1, 3, *size), self.grid(size))

    def check_prepared(self, views: Views) -> None:  # noqa: B027
        """Refuse what `pipeline` gave, if the tower cannot take it."""

    def frame(self, pipeline: Pipeline, image: Image.Image) -> Image.Image:
        return pipeline.frame(image)

    def quicker_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        """Equivalents for modules that spell out what one fused kernel does."""
        return {}

    def vision_modules(self) -> list[nn.Module]:
        """All that an attack runs."""
        return list(self.module.modules())

    def check_attackable(self, read: Callable[[Tensor], Tensor]) -> None:
        """Refuse what would run, but be attacked only in part. `read` gives the features of [0, 1] photos."""
        check_gradients_pass([part for block in self.blocks for part in block.modules()], self.device)

    def embed_text(self, words: Sequence[str], tokenizer: Any = None) -> Tensor:
        raise ValueError(
            f"{type(self.owner).__name__} has no text tower. Pass a whole CLIP or SigLIP model, "
            "or give text_embeddings."
        )

    def run(self, views: Views) -> Any:
        return self.module(views.pixels)

    @property
    def classifies(self) -> bool:
        return type(self.owner).__name__.endswith("ForImageClassification") or bool(
            getattr(self.owner, "num_classes", 0)
        )

    @property
    def prefix_tokens(self) -> int:
        return int(self.has_class_token)

    @property
    def width(self) -> int | None:
        return int(self._patch_projection.out_channels)

    def grid(self, size: Size) -> Size:
        rows, columns = self._patch_projection.stride[-2:]
        return size[0] // rows, size[1] // columns

    def to_grid(self, values: Tensor, grid: Size) -> Tensor:
        """Lay (..., N) values out as (..., rows, columns)."""
        return values.unflatten(-1, grid)

    @property
    def architecture(self) -> str:
        return f"{self.kind}, {len(self.blocks)} blocks, width {self.width}, {self.prefix_tokens} prefix tokens"

    @property
    def activation(self) -> str | None:
        """The same weights are often loaded under GELU and under QuickGELU, and give other tokens."""
        names = {type(part).__name__.lower() for whole in (self.stem, *self.blocks) for part in whole.modules()}
        return ", ".join(sorted({found for name in names for found in _ACTIVATIONS.findall(name)})) or None

    def feature_weights(self) -> list[Tensor]:
        """The parameters that shape the tokens. Heads are left out: they are often freshly initialised."""
        parts = [self.stem, *self.blocks, *([self.final_norm] if self.final_norm else [])]
        return [*self.module.parameters(recurse=False), *(p for part in parts for p in part.parameters())]

    @property
    def inner_blocks(self) -> Sequence[int]:
        """Blocks whose outputs the language model reads too."""
        return ()

    def layers(self, forward: Forward, views: Views, layer: int | None) -> Tensor:
        """(views, layers, N, d): the tokens at `layer`, then those of the inner blocks before it."""
        if layer == 0:
            hidden = [input_of(self.blocks[0], forward)]
        else:
            last = (self.final_norm or self.blocks[-1]) if layer is None else self.blocks[layer - 1]
            inner = [self.blocks[index] for index in self.inner_blocks if index + 1 < (layer or len(self.blocks))]
            hidden = outputs_of([*inner, last], forward)[::-1]
        if hidden[0].ndim == 2:  # the images of a batch, packed into one sequence
            hidden = [each.unflatten(0, (len(views), -1)) for each in hidden]
        return (torch.stack(hidden, 1) if len(hidden) > 1 else hidden[0][:, None])[:, :, self.prefix_tokens :]

    def attention(self, forward: Forward, views: Views, layer: int | None) -> Tensor:
        return class_attention(self.attention_block(layer), forward)[:, self.prefix_tokens :]

    def attention_block(self, layer: int | None) -> nn.Module:
        if not self.has_class_token:
            raise ValueError(f'This {self.kind} has no class token to attend from; use token_weights="norm".')
        depth = len(self.blocks)
        if layer is not None and check_count("attention_layer", layer, minimum=-depth) >= depth:
            raise ValueError(f"attention_layer must be below {depth}, the number of blocks, not {layer}.")
        return self.blocks[depth // 2 if layer is None else layer]

    @property
    def device(self) -> torch.device:
        return next(self.stem.parameters(), torch.empty(0)).device

    @property
    def _patch_projection(self) -> nn.Conv2d | nn.Conv3d:
        return [part for part in self.stem.modules() if isinstance(part, nn.Conv2d | nn.Conv3d)][-1]


class FramingTower(Tower):
    """A tower whose preprocessing is one resize and one crop."""

    @abstractmethod
    def framing(self, size: Size) -> Framing: ...

    def pipeline(self, normalization: Normalization, rounded: bool) -> Pipeline:
        return FramingPipeline(self.framing, normalization)

    def preprocessing(self) -> dict[str, Any]:
        return {"480 x 640": json.loads(json.dumps(asdict(self.framing((480, 640)))))}


def is_a(module: object, library: str, *class_names: str) -> bool:
    """isinstance by name, so that recognising a model imports no optional library."""
    return any(
        parent.__module__.partition(".")[0] == library and parent.__name__ in class_names
        for parent in type(module).__mro__
    )


def as_size(value: int | Sequence[int]) -> Size:
    return (value, value) if isinstance(value, int) else (int(value[0]), int(value[1]))
