"""What the transformers families share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL import Image
from torch import Tensor, nn

from ...preprocessing.framing import Framing, Size, scale_shortest_edge
from ...preprocessing.normalization import UNNORMALIZED, Normalization
from ..tower import Tower, as_size, is_a


class TransformersTower(Tower):
    final_norm_name: str | None = None
    # The family's usual preprocessing, for a model with no processor: squash, or scale and crop.
    usual_crop_share: float | None = None
    usual_resample = Image.Resampling.BICUBIC

    @classmethod
    def within(cls, owner: Any) -> "TransformersTower":
        """Found by its parts, since the attribute paths move between versions of transformers."""
        return cls(next(part for part in owner.modules() if _embeds_patches(part)), owner)

    @property
    def stem(self) -> nn.Module:
        return self.module.embeddings

    @property
    def blocks(self) -> Sequence[nn.Module]:
        holder = getattr(self.module, "encoder", self.module)
        return holder.layers if hasattr(holder, "layers") else holder.layer

    @property
    def final_norm(self) -> nn.Module | None:
        return getattr(self.module, self.final_norm_name) if self.final_norm_name else None

    @property
    def size(self) -> Size | None:
        embeddings = self.module.embeddings
        return as_size(getattr(embeddings, "patch_embeddings", embeddings).image_size)

    @cached_property
    def processor(self) -> Any:
        """The image processor saved with the model, if there is one."""
        from transformers import AutoImageProcessor

        if not (name := getattr(self.owner, "name_or_path", "")):
            return None
        try:
            return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except OSError:
            return None

    @property
    def normalization(self) -> Normalization | None:
        if self.processor is None:
            return None
        if not self.processor.do_normalize:
            return UNNORMALIZED
        return Normalization.of(self.processor.image_mean, self.processor.image_std)

    @property
    def resample(self) -> Image.Resampling:
        return self.usual_resample if self.processor is None else Image.Resampling(self.processor.resample)

    def framing(self, size: Size) -> Framing:
        crop = self.size
        assert crop is not None
        if self.processor is None:
            share = self.usual_crop_share
            resized = scale_shortest_edge(size, round(min(crop) / share)) if share else crop
            return Framing((resized,), crop, self.resample)
        canvas = None
        if getattr(self.processor, "do_pad", False) and hasattr(self.processor, "pad_to_square"):  # LLaVA's option
            size = canvas = (max(size), max(size))
        # A processor that is stale about the size still tells the share that is cropped.
        scale = crop[0] / (processor_size(self.processor) or crop)[0]
        if edge := self.processor.size.get("shortest_edge"):
            resized = scale_shortest_edge(size, round(edge * scale))
        elif getattr(self.processor, "do_center_crop", False):
            resized = (
                round(self.processor.size["height"] * scale),
                round(self.processor.size["width"] * scale),
            )
        else:
            resized = crop
        fill = tuple(int(255 * value) for value in self.processor.image_mean) if canvas else (0, 0, 0)
        return Framing((resized,), crop, self.resample, fill=fill, canvas=canvas)

    def embed(self, pixels: Tensor) -> Tensor:
        hidden = self.run(pixels)[0]
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)

    def _embed_with_text_tower(self, words: Sequence[str], tokenizer: Any, padding: str) -> Tensor:
        if not hasattr(self.owner, "get_text_features"):
            return super().embed_text(words)
        if tokenizer is None:
            if not self.owner.name_or_path:
                raise ValueError("The model was not loaded with a tokenizer; pass tokenizer or text_embeddings.")
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(self.owner.name_or_path, trust_remote_code=False)
        features = self.owner.get_text_features(
            **tokenizer(list(words), padding=padding, return_tensors="pt").to(self.device)
        )
        return getattr(features, "pooler_output", features)


def has_model_type(module: Any, *model_types: str) -> bool:
    return is_a(module, "transformers", "PreTrainedModel") and module.config.model_type in model_types


def processor_size(processor: Any) -> Size | None:
    """The size of the images, or tiles, that an image processor puts out; None if that varies."""
    if tile := getattr(processor, "max_image_size", None):
        return as_size(tile["longest_edge"])
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    return (size["height"], size["width"]) if size.get("height") else None


def _embeds_patches(module: nn.Module) -> bool:
    embeddings = getattr(module, "embeddings", None)
    return isinstance(embeddings, nn.Module) and any(isinstance(m, nn.Conv2d) for m in embeddings.modules())
