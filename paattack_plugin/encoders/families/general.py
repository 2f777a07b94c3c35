"""Any other transformers model with `get_image_features`, attacked on the tokens that its language model reads."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...execution.borrowing import replaced_forward
from ...execution.soundness import check_gradients_pass
from ...execution.taps import Forward
from ...preprocessing.normalization import Normalization
from ...preprocessing.pipeline import Inputs, Pipeline
from ...preprocessing.processors import image_processor_of
from ...preprocessing.views import Views
from ..tower import Tower, is_a
from .transformers_tower import TransformersTower

_OTHER_MODALITIES = re.compile(r"language_model|text_\w+|\w*audio\w*|decoder|lm_head|shared")
_PRODUCTS = nn.Linear | nn.Conv2d | nn.Conv3d
_PROBE_SIDE = 112


class GeneralTower(TransformersTower):
    """`module` has `get_image_features`. A photo is one view: all of its pixel tensors, flattened into one row."""

    has_class_token = False
    reads_projector = True
    final_norm = None
    width = None
    size = None

    def __init__(self, module: Any, owner: Any) -> None:
        super().__init__(module, owner)
        self.kind = f"{owner.config.model_type} with its projector"

    def vision_modules(self) -> list[nn.Module]:
        return list(self._vision_side().values())

    @property
    def stem(self) -> nn.Module:
        side = self._vision_side()
        products = [path for path, part in side.items() if isinstance(part, _PRODUCTS)] or list(side)
        return side[next((path for path in products if "patch_embed" in path), products[0])]

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The deepest stack of layers that follows the stem. They only choose which products are in 16 bits."""
        stem = self.stem
        stacks = (part for part in self.vision_modules() if isinstance(part, nn.ModuleList | nn.Sequential))
        later = (list(stack) for stack in stacks if stem not in stack.modules())
        return max(later, key=len, default=[]) or [nn.Identity()]

    @property
    def architecture(self) -> str:
        return self.kind

    def feature_weights(self) -> list[Tensor]:
        return [weight for part in self.vision_modules() for weight in part.parameters(recurse=False)]

    def usual_processor(self) -> Any:
        raise ValueError(f"{type(self.owner).__name__} was not loaded with a processor; pass processor=...")

    def fitting_settings(self, image_processor: Any) -> dict[str, Any]:
        from transformers import PROCESSOR_MAPPING, PixtralProcessor

        config = self.owner.config
        if PROCESSOR_MAPPING.get(type(config), None) is not PixtralProcessor:
            return {}
        # The whole processor rounds sizes to merged patches, which the saved image processor does not know.
        return {"patch_size": config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)}

    def pipeline(self, normalization: Normalization, rounded: bool) -> Pipeline:
        if self.processor and not hasattr(image_processor_of(self.processor), "backend"):
            self._refuse("its image processor has no torch version, so no gradient passes it")
        return super().pipeline(normalization, rounded)

    def views(self, prepare: Callable[[Any], Inputs], photos: Any) -> Views:
        each = [prepare(photos[index : index + 1]) for index in range(len(photos))]
        arguments = self._arguments(each[0])
        shapes = {name: value.shape for name, value in arguments.items() if _is_float(value)}
        rows = torch.stack([torch.cat([inputs[name].flatten().float() for name in shapes]) for inputs in each])
        if torch.is_grad_enabled() and getattr(photos, "requires_grad", False) and not rows.requires_grad:
            self._refuse("no gradient passes its image processor")
        return Views(rows, None, (shapes, {name: value for name, value in arguments.items() if name not in shapes}))

    def frame(self, pipeline: Pipeline, image: Image.Image) -> Image.Image:
        raise ValueError(f"{type(self.owner).__name__} has no one input size to bring images to; keep their size.")

    def run(self, views: Views) -> Tensor:
        """(photos, layers, N, d). Photos go one by one, as each model has its own way to batch them."""
        stem, device = self.stem, views.pixels.device
        dtype = next(stem.parameters(), views.pixels).dtype
        # Autocast is still on from the photo or tile before, and 16 bits would round small changes of pixels away.
        with replaced_forward(stem, torch.autocast(device.type, enabled=False)(stem.forward)):
            return torch.stack([self._features(row, *views.context) for row in views.pixels.to(dtype)])

    def layers(self, forward: Forward, views: Views, layer: int | None) -> Tensor:
        return self.run(views)

    def embed(self, views: Views) -> Tensor:
        return self.run(views)[:, 0].mean(1)

    def check_attackable(self, read: Callable[[Tensor], Tensor]) -> None:
        """Nothing is known of this model, so try one gradient."""

        def check_recording(layer: nn.Module, _: object) -> None:
            if not torch.is_grad_enabled():
                self._refuse(f"it runs {layer._get_name()} layers under no_grad")

        modules = self.vision_modules()
        check_gradients_pass(modules, self.device)
        with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
            for layer in modules:
                if isinstance(layer, _PRODUCTS):
                    stack.enter_context(layer.register_forward_pre_hook(check_recording))
            photo = torch.rand(1, 3, _PROBE_SIDE, _PROBE_SIDE, generator=torch.Generator().manual_seed(0))
            value = read(photo.requires_grad_())[..., 0].float().sum()
            gradient = torch.autograd.grad(value, photo, allow_unused=True)[0] if value.requires_grad else None
        if gradient is None or not gradient.any():
            self._refuse("no gradient passes get_image_features, as where a quantiser turns images into codes")

    def _vision_side(self) -> dict[str, nn.Module]:
        """Towers and projectors go by many names, so they are what is left without the text and audio sides."""
        decoder = self.owner.get_decoder()

        def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
            yield path, module
            for name, child in module.named_children():
                if child is not decoder and not _OTHER_MODALITIES.fullmatch(name):
                    yield from walk(f"{path}.{name}", child)

        return dict(walk("", self.module))

    def _arguments(self, inputs: Inputs) -> Inputs:
        """Matched by name, as `generate` does."""
        parameters = inspect.signature(self.module.get_image_features).parameters
        for name, each in parameters.items():
            if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD and name not in inputs:
                self._refuse(f"get_image_features needs {name}, which its image processor does not give")
        arguments = {name: inputs[name] for name in parameters if name in inputs}
        if not any(map(_is_float, arguments.values())):
            self._refuse(f"get_image_features takes no pixels of its image processor's {', '.join(inputs)}")
        return arguments

    def _features(self, row: Tensor, shapes: dict[str, torch.Size], others: Inputs) -> Tensor:
        parts = row.split([shape.numel() for shape in shapes.values()])
        pixels = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        others = {name: value.to(row.device) if isinstance(value, Tensor) else value for name, value in others.items()}
        output = self.module.get_image_features(**pixels, **others, return_dict=True)
        layers = [getattr(output, "pooler_output", None), *(getattr(output, "deepstack_features", None) or ())]
        if not (tokens := [_tokens(layer) for layer in layers if layer is not None]):
            self._refuse("get_image_features gives no pooler_output, so what its language model reads is unknown")
        return torch.stack(tokens)

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(f"{type(self.owner).__name__} cannot be attacked: {cause}.")


def _tokens(features: Any) -> Tensor:
    """(N, d), from a tensor, or from lists of them by image or tile."""
    return torch.cat([part.flatten(0, -2) for part in tree_leaves(features) if isinstance(part, Tensor)])


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def recognise(module: Any) -> Tower | None:
    if not is_a(module, "transformers", "PreTrainedModel"):
        return None
    # The base model first: the method of the model around it may drop arguments.
    holder = next((each for each in (module.base_model, module) if hasattr(each, "get_image_features")), None)
    return holder and GeneralTower(holder, module)
