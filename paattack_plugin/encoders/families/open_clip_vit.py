"""open_clip models, their `.visual` and OpenFlamingo, with open_clip's own ViT or a timm trunk."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...execution.taps import first_tensor
from ...preprocessing.framing import Framing, Size, torchvision_framing
from ...preprocessing.normalization import Normalization
from ...preprocessing.views import Views
from ..tower import FramingTower, Tower, as_size, is_a
from . import timm_vit

_CLIP_VOCABULARY = 49408


class _OpenClipModel(FramingTower):
    """Preprocessing and embeddings come from open_clip, also where the ViT is timm's."""

    @property
    def _visual(self) -> Any:
        return _visual_of(self.owner)

    @property
    def normalization(self) -> Normalization | None:
        mean, std = (getattr(self._visual, name, None) for name in ("image_mean", "image_std"))
        return None if mean is None else Normalization.of(mean, std)

    def framing(self, size: Size) -> Framing:
        config = getattr(self._visual, "preprocess_cfg", {})
        assert self.size is not None
        mode, interpolation = config.get("resize_mode", "shortest"), config.get("interpolation", "bicubic")
        fill = (config.get("fill_color", 0),) * 3
        return torchvision_framing(size, self.size, self.size, mode, interpolation, fill)

    def embed(self, views: Views) -> Tensor:
        return first_tensor(self._visual(views.pixels))

    def vision_modules(self) -> list[nn.Module]:
        return list(self._visual.modules())

    def embed_text(self, words: Sequence[str], tokenizer: Any = None) -> Tensor:
        if not hasattr(self.owner, "encode_text"):
            return super().embed_text(words)
        if tokenizer is None:
            if getattr(self.owner, "vocab_size", None) != _CLIP_VOCABULARY:
                raise ValueError("This model has its own vocabulary; pass tokenizer=open_clip.get_tokenizer(name).")
            import open_clip

            tokenizer = open_clip.SimpleTokenizer(context_length=self.owner.context_length)
        return self.owner.encode_text(tokenizer(list(words)).to(next(self.owner.parameters()).device))


class OpenClipTower(_OpenClipModel):
    kind = "open_clip ViT"
    is_openai_style_clip = True

    @property
    def stem(self) -> nn.Module:
        return self.module.conv1

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.module.transformer.resblocks

    @property
    def final_norm(self) -> nn.Module | None:
        pools_first = self.module.attn_pool is not None or getattr(self.module, "final_ln_after_pool", True)
        return None if pools_first else self.module.ln_post

    @property
    def size(self) -> Size:
        return as_size(self.module.image_size)


class OpenClipTimmTower(_OpenClipModel, timm_vit.TimmTower):
    def embed(self, views: Views) -> Tensor:
        # The projection lies outside the trunk, so it keeps the user's dtype.
        pooled = self.module(views.pixels)
        return self._visual.head(pooled.to(next(self._visual.head.parameters(), pooled).dtype))


def _visual_of(model: Any) -> Any:
    if is_a(model, "open_flamingo", "Flamingo"):
        return model.vision_encoder
    return model.visual if is_a(model, "open_clip", "CLIP", "CustomTextCLIP", "CoCa") else model


def recognise(module: Any) -> Tower | None:
    visual = _visual_of(module)
    if is_a(visual, "open_clip", "VisionTransformer"):
        return OpenClipTower(visual, module)
    if is_a(visual, "open_clip", "TimmModel") and timm_vit.recognise(visual.trunk):
        return OpenClipTimmTower(visual.trunk, module)
    return None
