"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, whose token count follows the image. Tokens keep the model's own order."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ...preprocessing.framing import Size
from ...preprocessing.pipeline import Inputs, Pipeline
from ...preprocessing.views import Views
from ..tower import Tower, is_a
from .transformers_tower import TransformersTower, has_model_type

_KINDS = {
    "Qwen2VisionTransformerPretrainedModel": "Qwen2-VL",
    "Qwen2_5_VisionTransformerPretrainedModel": "Qwen2.5-VL",
    "Qwen3VLVisionModel": "Qwen3-VL",
    "Qwen3VLMoeVisionModel": "Qwen3-VL",
}


class QwenTower(TransformersTower):
    has_class_token = False

    @property
    def stem(self) -> nn.Module:
        return self.module.patch_embed

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.module.blocks

    @property
    def inner_blocks(self) -> Sequence[int]:
        return sorted(getattr(self.module.config, "deepstack_visual_indexes", ()))

    @property
    def size(self) -> None:
        return None

    def usual_processor(self) -> Any:
        from transformers import Qwen2VLImageProcessor

        patch, merge = self.module.config.patch_size, self.module.config.spatial_merge_size
        areas = {"shortest_edge": (patch * merge) ** 2, "longest_edge": sys.maxsize}
        return Qwen2VLImageProcessor(size=areas, patch_size=patch, merge_size=merge)

    def views(self, prepare: Callable[[Any], Inputs], photos: Any) -> Views:
        inputs = prepare(photos)
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        return Views(inputs["pixel_values"].unflatten(0, (len(photos), -1)), (rows, columns))

    def frame(self, pipeline: Pipeline, image: Image.Image) -> Image.Image:
        _, rows, columns = (pipeline.of_image(image)["image_grid_thw"][0] * self.module.config.patch_size).tolist()
        return image.resize((columns, rows), Image.Resampling(self.preprocessing()["resample"]))

    def run(self, views: Views) -> Any:
        grids = ((1, *(views.grid or ())),) * len(views)
        pixels, config = views.pixels.flatten(0, 1), self.module.config
        if "flash" in config._attn_implementation:  # which wants the lengths on the device
            return self.module(pixels, grid_thw=torch.tensor(grids, device=pixels.device))
        window = (config.window_size, config.patch_size) if hasattr(config, "window_size") else None
        names = ("num_grid_per_side", "interpolation_mode", "interpolation_align_corners")
        table = tuple(getattr(self.module, name) for name in names) if hasattr(self.module, names[1]) else None
        return self.module(pixels, **_positions(grids, config.spatial_merge_size, window, table, pixels.device))

    def embed(self, views: Views) -> Tensor:
        return self.layers(lambda: self.run(views), views, None)[:, 0].mean(1)

    def to_grid(self, values: Tensor, grid: Size) -> Tensor:
        config = self.module.config
        merge = config.spatial_merge_size
        squares = values.unflatten(-1, (-1, merge, merge))
        if hasattr(config, "window_size"):  # Qwen2.5-VL also sorts the squares by attention window
            from transformers.vision_utils import get_vision_window_index

            order, _ = get_vision_window_index(torch.tensor([(1, *grid)]), merge, config.window_size, config.patch_size)
            squares = squares[..., order.argsort(), :, :]
        return squares.unflatten(-3, (grid[0] // merge, -1)).transpose(-3, -2).reshape(*values.shape[:-1], *grid)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _positions(grids: tuple, merge: int, window: tuple | None, table: tuple | None, device: torch.device) -> Inputs:
    """What the tower would work out at each pass, waiting for the device. Lengths stay on the CPU, which reads them."""
    from transformers import vision_utils

    grid = torch.tensor(grids)
    found = {"grid_thw": grid, "position_ids": vision_utils.get_vision_position_ids(grid, merge).to(device)}
    if window:
        order, lengths = vision_utils.get_vision_window_index(grid, merge, *window)
        found |= {"window_index": order.to(device), "cu_window_seqlens": lengths}
    if table:
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(grid, *table, merge)
        found |= {"interp_indices": indices.to(device), "interp_weights": weights.to(device)}
    return found


def recognise(module: Any) -> Tower | None:
    whole = has_model_type(module, "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
    visual = module.base_model.visual if whole else module
    for name, kind in _KINDS.items():
        if is_a(visual, "transformers", name):
            tower = QwenTower(visual, module)
            tower.kind = kind
            return tower
    return None
