"""The tower behind Encoder.custom: the user's functions supply the tokens and the attention."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ...execution.taps import Forward
from ...preprocessing.framing import Framing, Size
from ...preprocessing.views import Views
from ..tower import FramingTower

ReadFunction = Callable[[Any, Tensor], Tensor]


class _Call(nn.Module):
    """The user's function as one block, so that the tuned pass can hook it."""

    def __init__(self, read: ReadFunction) -> None:
        super().__init__()
        self._read = read

    def forward(self, model: nn.Module, pixels: Tensor) -> Tensor:
        return self._read(model, pixels)


class CustomTower(FramingTower):
    normalization = None
    final_norm = None
    width = None

    def __init__(
        self, model: nn.Module, tokens: ReadFunction, attention: ReadFunction | None, size: Size, grid: Size
    ) -> None:
        super().__init__(model)
        self.kind = f"custom {type(model).__name__}"
        self.has_class_token = attention is not None
        self._block = _Call(tokens)
        self._attention = attention
        self._size = size
        self._grid = grid

    @property
    def stem(self) -> nn.Module:
        return self.module

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return [self._block]

    @property
    def size(self) -> Size:
        return self._size

    @property
    def architecture(self) -> str:
        return self.kind

    def feature_weights(self) -> list[Tensor]:
        return list(self.module.parameters())

    def grid(self, size: Size) -> Size:
        return self._grid

    def framing(self, size: Size) -> Framing:
        return Framing(self._size, self._size)

    def run(self, views: Views) -> Tensor:
        return self._block(self.module, views.pixels)

    def layers(self, forward: Forward, views: Views, layer: int | None) -> Tensor:
        return self.run(views)[:, None]

    def attention(self, forward: Forward, views: Views, layer: int | None) -> Tensor:
        if layer is not None:
            raise ValueError("A custom encoder's attention function chooses its own layer; leave the layer unset.")
        self.attention_block(layer)
        assert self._attention is not None
        return self._attention(self.module, views.pixels)

    def embed(self, views: Views) -> Tensor:
        return self.run(views).mean(1)
