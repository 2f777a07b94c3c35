"""What the transformers families share."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from ...preprocessing import processors
from ...preprocessing.framing import Size
from ...preprocessing.normalization import Normalization
from ...preprocessing.pipeline import Pipeline
from ...preprocessing.views import Views
from ..tower import Tower, as_size, is_a


class TransformersTower(Tower):
    final_norm_name: str | None = None
    takes_any_size = False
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
    def processor(self) -> Any:  # type: ignore[override]
        """The image processor saved with the model, unless `use_processor` gave another."""
        image_processor = saved_image_processor(self.owner)
        return image_processor and processors.configured(image_processor, self.fitting_settings(image_processor))

    def use_processor(self, processor: Any) -> None:
        processors.image_processor_of(processor)  # refuses anything else
        self.processor = processor

    def fitting_settings(self, image_processor: Any) -> dict[str, Any]:
        """What brings a saved processor up to date with a tower of another resolution."""
        if self.takes_any_size or self.size is None:
            return {}
        return processors.settings_for_size(image_processor, self.size)

    def usual_processor(self) -> Any:
        from transformers import CLIPImageProcessor

        assert self.size is not None
        crop, share = {"height": self.size[0], "width": self.size[1]}, self.usual_crop_share
        size = {"shortest_edge": round(min(self.size) / share)} if share else crop
        return CLIPImageProcessor(size=size, crop_size=crop, resample=self.usual_resample)

    @property
    def normalization(self) -> Normalization | None:
        return self.processor and processors.normalization_of(processors.image_processor_of(self.processor))

    def pipeline(self, normalization: Normalization, rounded: bool) -> Pipeline:
        stated = {"do_normalize": True, "image_mean": normalization.mean, "image_std": normalization.std}
        settings = {} if normalization == self.normalization else stated
        image_processor = processors.image_processor_of(self.processor or self.usual_processor(), **settings)
        return processors.ProcessorPipeline(image_processor, rounded)

    def preprocessing(self) -> dict[str, Any]:
        return processors.describe(self.processor or self.usual_processor())

    def check_prepared(self, views: Views) -> None:
        size = tuple(views.pixels.shape[2:])
        if self.size not in (None, size) and not self.takes_any_size:
            raise ValueError(f"The processor gives images of {size} pixels, but the {self.kind} takes {self.size}.")

    def vision_modules(self) -> list[nn.Module]:
        projection = getattr(self.owner, "visual_projection", None)
        return [*self.module.modules(), *(projection.modules() if projection else ())]

    def embed(self, views: Views) -> Tensor:
        hidden = self.run(views)[0]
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
            **tokenizer(list(words), padding=padding, return_tensors="pt").to(
                next(self.owner.text_model.parameters()).device
            )
        )
        return getattr(features, "pooler_output", features)


def has_model_type(module: Any, *model_types: str) -> bool:
    return is_a(module, "transformers", "PreTrainedModel") and module.config.model_type in model_types


def saved_image_processor(model: Any) -> Any:
    """As the model's whole processor would run it. None only where there is none to load."""
    import transformers

    name = getattr(model, "name_or_path", "")
    files = (Path(name, file) for file in ("preprocessor_config.json", "processor_config.json"))
    if not name or (Path(name).is_dir() and not any(map(Path.exists, files))):
        return None
    try:
        image_processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(
            f"The processor of {name} cannot be loaded ({error}). Load it yourself and pass processor=..."
        ) from error
    whole = transformers.PROCESSOR_MAPPING.get(type(model.config), None)
    return processors.image_processor_of(image_processor, **getattr(whole, "images_kwargs", {}))


def _embeds_patches(module: nn.Module) -> bool:
    embeddings = getattr(module, "embeddings", None)
    return isinstance(embeddings, nn.Module) and any(isinstance(m, nn.Conv2d) for m in embeddings.modules())
