"""Qwen3-VL, whose token count follows the image. Tokens keep the model's order: by merge window."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...preprocessing.framing import Framing, Size
from ..tower import Tower, is_a
from .transformers_tower import TransformersTower, has_model_type


class Qwen3VlTower(TransformersTower):
    kind = "Qwen3-VL"
    has_class_token = False

    @property
    def stem(self) -> nn.Module:
        return self.module.patch_embed

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.module.blocks

    @property
    def size(self) -> None:
        return None

    def framing(self, size: Size) -> Framing:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        window = self.module.config.patch_size * self.module.config.spatial_merge_size
        areas = self.processor.size if self.processor else {"shortest_edge": window**2, "longest_edge": sys.maxsize}
        resized = smart_resize(*size, window, areas["shortest_edge"], areas["longest_edge"])
        return Framing((resized,), resized, self.resample)

    def run(self, pixels: Tensor) -> Any:
        grid = self.grid((pixels.shape[2], pixels.shape[3]))
        grids = torch.tensor([(1, *grid)] * len(pixels), device=pixels.device)
        return self.module(self.patches(pixels), grid_thw=grids)

    def patches(self, pixels: Tensor) -> Tensor:
        """The processor's `pixel_values`: a row a patch, with the still image repeated over time."""
        config = self.module.config
        window = (-1, config.spatial_merge_size, config.patch_size)
        split = pixels.unflatten(3, window).unflatten(2, window)
        patches = split.permute(0, 2, 5, 3, 6, 1, 4, 7).flatten(0, 4)
        return torch.stack([patches] * config.temporal_patch_size, dim=2).flatten(1)

    def embed(self, pixels: Tensor) -> Tensor:
        return self.tokens(lambda: self.run(pixels), pixels, None).mean(1)

    def to_grid(self, values: Tensor, grid: Size) -> Tensor:
        merge = self.module.config.spatial_merge_size
        windows = values.unflatten(-1, (grid[0] // merge, grid[1] // merge, merge, merge))
        return windows.transpose(-3, -2).reshape(*values.shape[:-1], *grid)


def recognise(module: Any) -> Tower | None:
    if is_a(module, "transformers", "Qwen3VLVisionModel", "Qwen3VLMoeVisionModel"):
        return Qwen3VlTower(module)
    if has_model_type(module, "qwen3_vl", "qwen3_vl_moe"):
        return Qwen3VlTower(module.base_model.visual, module)
    return None
