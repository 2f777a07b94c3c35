"""timm's VisionTransformer and Eva, whatever weights they hold."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...preprocessing.framing import Framing, Size, torchvision_framing
from ...preprocessing.normalization import Normalization
from ...preprocessing.views import Views
from ..tower import FramingTower, Tower, as_size, is_a

_CROP_MODES = {"center": "shortest", "squash": "squash", "border": "longest"}


class TimmTower(FramingTower):
    def __init__(self, module: Any, owner: Any = None) -> None:
        super().__init__(module, owner)
        self.kind = "timm Eva" if is_a(module, "timm", "Eva") else "timm ViT"
        self.has_class_token = module.cls_token is not None
        self.is_openai_style_clip = isinstance(getattr(module, "norm_pre", None), nn.LayerNorm)

    @property
    def stem(self) -> nn.Module:
        return self.module.patch_embed

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.module.blocks

    @property
    def final_norm(self) -> nn.Module:
        return self.module.norm

    @property
    def prefix_tokens(self) -> int:
        return self.module.num_prefix_tokens

    @property
    def size(self) -> Size:
        return as_size(self.module.patch_embed.img_size)

    def takes(self, size: Size) -> bool:
        stem = self.module.patch_embed
        whole_patches = not any(length % patch for length, patch in zip(size, stem.patch_size, strict=True))
        return size == self.size or (self.module.dynamic_img_size and (whole_patches or stem.dynamic_img_pad))

    def grid(self, size: Size) -> Size:
        return as_size(self.module.patch_embed.dynamic_feat_size(size))

    @property
    def normalization(self) -> Normalization | None:
        config = self._config
        return Normalization.of(config["mean"], config["std"]) if "mean" in config else None

    def framing(self, size: Size) -> Framing:
        config = self._config
        share = config.get("crop_pct") or 1.0
        return torchvision_framing(
            size,
            scaled=(math.floor(self.size[0] / share), math.floor(self.size[1] / share)),
            crop=self.size,
            mode=_CROP_MODES[config.get("crop_mode") or "center"],
            interpolation=config.get("interpolation", "bicubic"),
            fill=tuple(round(255 * value) for value in config.get("mean", (0, 0, 0))),
        )

    def embed(self, views: Views) -> Tensor:
        return self.module.forward_head(self.module.forward_features(views.pixels), pre_logits=True)

    @property
    def _config(self) -> dict[str, Any]:
        return getattr(self.module, "pretrained_cfg", None) or {}


def recognise(module: Any) -> Tower | None:
    return TimmTower(module) if is_a(module, "timm", "VisionTransformer", "Eva") else None
