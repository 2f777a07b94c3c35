"""Any other transformers model with `get_image_features`, attacked on the tokens that its language model reads."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...execution.taps import Forward
from ...preprocessing.pipeline import Inputs, Pipeline
from ...preprocessing.views import Views
from ..tower import Tower, is_a
from .transformers_tower import TransformersTower


class GeneralTower(TransformersTower):
    """A photo is one view: all of the processor's pixel tensors for it, flattened into one row."""

    has_class_token = False
    reads_projector = True
    final_norm = None
    width = None
    size = None

    def __init__(self, module: Any, owner: Any) -> None:
        super().__init__(module, owner)
        self.kind = f"{owner.config.model_type} with its projector"

    @cached_property
    def _vision_modules(self) -> list[nn.Module]:
        decoder = self.owner.get_decoder()
        language = set() if decoder in (self.owner, self.module) else set(decoder.modules())
        head = self.owner.get_output_embeddings()
        return [part for part in self.module.modules() if part not in language and part is not head]

    def vision_modules(self) -> list[nn.Module]:
        return self._vision_modules

    @property
    def stem(self) -> nn.Module:
        weighted = (part for part in self.vision_modules() if isinstance(part, nn.Conv2d | nn.Conv3d | nn.Linear))
        return next(weighted)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        lists = [part for part in self.vision_modules() if isinstance(part, nn.ModuleList)]
        return list(max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=[self.stem]))

    @property
    def architecture(self) -> str:
        return self.kind

    def feature_weights(self) -> list[Tensor]:
        return [weight for part in self.vision_modules() for weight in part.parameters(recurse=False)]

    def usual_processor(self) -> Any:
        raise ValueError(f"{type(self.owner).__name__} was not loaded with a processor; pass processor=...")

    def views(self, prepare: Callable[[Any], Inputs], photos: Any) -> Views:
        accepted = inspect.signature(self.module.get_image_features).parameters
        each = [prepare(photos[index : index + 1]) for index in range(len(photos))]
        others = {name: value for name, value in each[0].items() if name in accepted}
        shapes = {name: others.pop(name).shape for name in list(others) if _holds_pixels(name, others[name])}
        if not shapes:
            raise TypeError(f"{type(self.owner).__name__}'s get_image_features takes none of {', '.join(each[0])}.")
        rows = [torch.cat([inputs[name].flatten() for name in shapes]) for inputs in each]
        return Views(torch.stack(rows), None, (shapes, others))

    def frame(self, pipeline: Pipeline, image: Image.Image) -> Image.Image:
        raise ValueError(f"{type(self.owner).__name__} has no one input size to bring images to; keep their size.")

    def run(self, views: Views) -> Tensor:
        return torch.stack([self._features(row, *views.context) for row in views.pixels])

    def layers(self, forward: Forward, views: Views, layer: int | None) -> Tensor:
        return self.run(views)

    def embed(self, views: Views) -> Tensor:
        return self.run(views)[:, 0].mean(1)

    def _features(self, row: Tensor, shapes: dict[str, torch.Size], others: dict[str, Any]) -> Tensor:
        parts = row.split([shape.numel() for shape in shapes.values()])
        pixels = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        others = {name: value.to(row.device) if isinstance(value, Tensor) else value for name, value in others.items()}
        output = self.module.get_image_features(**pixels, **others, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_tokens(layer) for layer in layers if layer is not None])


def _tokens(features: Any) -> Tensor:
    return torch.cat([part.flatten(0, -2) for part in tree_leaves(features) if isinstance(part, Tensor)])


def _holds_pixels(name: str, value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and ("pixel" in name or "patches" in name) and "mask" not in name


def recognise(module: Any) -> Tower | None:
    if not is_a(module, "transformers", "PreTrainedModel"):
        return None
    holder = next((each for each in (module.base_model, module) if hasattr(each, "get_image_features")), None)
    return holder and GeneralTower(holder, module)
