"""transformers' own image processors, run so that gradients pass. None of their rules is repeated here."""

import copy
import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map

from ..gradients import with_gradient
from ..images import nearest_levels, to_pillow
from .framing import Size
from .normalization import UNNORMALIZED, Normalization
from .pipeline import Inputs, Pipeline
from .resizing import QuickResizing

TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


def image_processor_of(processor: Any, **settings: Any) -> Any:
    """A private image processor that does by itself what `processor` has it do, and then follows `settings`.

    A whole processor passes options of its own: InternVL's turns tiling on.
    """
    image_processor = getattr(processor, "image_processor", processor)
    if not hasattr(image_processor, "valid_kwargs"):
        raise TypeError(f'processor must be a transformers processor, "stock" or None, not {processor!r:.60}.')
    private = copy.copy(image_processor)
    options = {**getattr(processor, "images_kwargs", {}), **settings}
    if type(processor).__name__ == "PixtralProcessor":  # the one that computes an option as it runs
        options.setdefault("patch_size", processor.patch_size * processor.spatial_merge_size)
    known = {name: value for name, value in options.items() if name in setting_names(image_processor)}
    standard = private._standardize_kwargs(**known)  # sizes become SizeDicts
    vars(private).update({name: standard.get(name, value) for name, value in known.items()})
    return private


def setting_names(image_processor: Any) -> set[str]:
    unrelated = {"return_tensors", "device", "data_format", "input_data_format", "disable_grouping"}
    return set(image_processor.valid_kwargs.__annotations__) - unrelated


def configured(processor: Any, settings: Mapping[str, Any]) -> Any:
    """A copy of a processor, whole or not, that follows `settings` wherever it is used."""
    settings, image_processor = dict(settings), image_processor_of(processor)
    template = settings.pop("chat_template", None) if hasattr(processor, "image_processor") else None
    if settings.get("do_pad") and type(processor).__name__ == "LlavaProcessor":
        from transformers import LlavaImageProcessor

        # Checkpoints name CLIP's, which pads to no square.
        image_processor = LlavaImageProcessor.from_dict(image_processor.to_dict())
    for name, edge in {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}.items():
        if name in settings and name in setting_names(image_processor):  # Qwen's reads them only when it is made
            settings["size"] = {**dict(settings.get("size", image_processor.size)), edge: settings.pop(name)}
    if unknown := sorted(set(settings) - setting_names(image_processor)):
        known = ", ".join(sorted(setting_names(image_processor)))
        raise ValueError(f"{type(image_processor).__name__} has no setting {unknown[0]}. It has {known}.")
    image_processor = image_processor_of(image_processor, **settings)
    if not hasattr(processor, "image_processor"):
        return image_processor
    whole = copy.copy(processor)
    whole.image_processor, whole.chat_template = image_processor, template or processor.chat_template
    whole.images_kwargs = {k: v for k, v in getattr(processor, "images_kwargs", {}).items() if k not in settings}
    return whole


def processor_size(image_processor: Any) -> Size | None:
    """The size of the images, or tiles, that an image processor puts out; None if that varies."""
    if isinstance(tile := getattr(image_processor, "max_image_size", None), Mapping):
        return tile["longest_edge"], tile["longest_edge"]
    size = getattr(image_processor, "crop_size" if getattr(image_processor, "do_center_crop", False) else "size", None)
    return (size["height"], size["width"]) if size and size.get("height") else None


def settings_for_size(image_processor: Any, size: Size) -> dict[str, Any]:
    """What makes a processor give `size`, with the same share cropped away, after its tower was resized."""
    own = processor_size(image_processor)
    if own in (None, size) or hasattr(image_processor, "max_image_size"):
        return {}
    assert own is not None
    scales = {"height": size[0] / own[0], "width": size[1] / own[1]}
    return {
        name: {edge: round(length * scales.get(edge, scales["height"])) for edge, length in dict(stated).items()}
        for name in ("size", "crop_size")
        if (stated := getattr(image_processor, name, None))
    }


def normalization_of(image_processor: Any) -> Normalization:
    if not getattr(image_processor, "do_normalize", False) or image_processor.image_mean is None:
        return UNNORMALIZED  # some standardise each image
    return Normalization.of(image_processor.image_mean, image_processor.image_std)


def describe(processor: Any) -> dict[str, Any]:
    """All that decides a processor's output, as JSON values."""
    image_processor = image_processor_of(processor)
    stated = {name: getattr(image_processor, name, None) for name in sorted(setting_names(image_processor))}
    fields = {"class": type(image_processor).__name__} | {k: v for k, v in stated.items() if v is not None}
    return json.loads(json.dumps(fields, default=lambda value: dict(value) if hasattr(value, "get") else str(value)))


def differentiable(processor: Any, photos: Tensor, rounded: bool = True) -> Inputs:
    """The image processor's outputs for a [0, 1] batch. The pixels are on the batch's device."""
    return ProcessorPipeline(image_processor_of(processor), rounded)(photos)


@dataclass(frozen=True)
class ProcessorPipeline(Pipeline):
    """Values come from the 8-bit path, which clips and rounds after each resize, and gradients from the float one."""

    image_processor: Any  # a private image processor
    rounded: bool = True  # False for changes under one level, which the 8-bit path would not see

    def __post_init__(self) -> None:
        if self._setting("do_rescale") is False and 0 < max(normalization_of(self.image_processor).mean) <= 1:
            raise ValueError("This processor expects [0, 1] floats; set do_rescale=True, as for image files.")

    @property
    def thumbnail(self) -> int:  # type: ignore[override]
        return 0 if self.always_tiles or hasattr(self.image_processor, "do_pan_and_scan") else -1

    @property
    def always_tiles(self) -> bool:  # type: ignore[override]
        return bool(self._setting("image_grid_pinpoints"))

    def __call__(self, photos: Tensor) -> Inputs:
        device = photos.device
        if self.image_processor.backend == "pil":
            photos = photos.cpu()
        with torch.autocast(photos.device.type, enabled=False):
            if not self.rounded:
                outputs = self._smooth(photos)
            else:
                outputs = _run(self.image_processor, nearest_levels(photos))
                if photos.requires_grad and torch.is_grad_enabled():
                    outputs = tree_map(_with_gradient_of, outputs, self._smooth(photos))
        return tree_map(lambda value: value.to(device) if _is_pixels(value) else value, outputs)

    def of_image(self, image: Image.Image) -> Inputs:
        return dict(self.image_processor([image], return_tensors="pt"))

    def frame(self, image: Image.Image) -> Image.Image:
        plain = image_processor_of(self.untiled().image_processor, do_normalize=False, do_rescale=False)
        views = plain([image], return_tensors="pt")["pixel_values"]
        return to_pillow(views.reshape(-1, *views.shape[-3:])[self.thumbnail].to(torch.uint8))

    def untiled(self) -> "ProcessorPipeline":
        settings: dict[str, Any] = {name: False for name in TILING_SWITCHES if self._setting(name)}
        if isinstance(tile := self._setting("max_image_size"), Mapping):  # or it enlarges first
            settings["size"] = tile
        return ProcessorPipeline(image_processor_of(self.image_processor, **settings), self.rounded)

    def _setting(self, name: str) -> Any:
        return getattr(self.image_processor, name, None)

    def _smooth(self, photos: Tensor) -> Inputs:
        image_processor = self.image_processor
        if image_processor.backend == "pil":
            import transformers

            twin = getattr(transformers, type(image_processor).__name__.removesuffix("Pil"))
            image_processor = twin.from_dict(image_processor.to_dict())
        return _run(image_processor, photos.float() * 255)


def _run(image_processor: Any, levels: Tensor) -> Inputs:
    lanczos = not levels.is_cpu and getattr(image_processor, "resample", None) == Image.Resampling.LANCZOS
    filter = {"resample": Image.Resampling.BICUBIC} if lanczos else {}  # or transformers warns of its fallback
    is_real = levels.is_cpu and not levels.is_floating_point()
    with nullcontext() if is_real else QuickResizing(lanczos):
        return dict(image_processor(list(levels), return_tensors="pt", input_data_format="channels_first", **filter))


def _is_pixels(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _with_gradient_of(exact: Any, smooth: Any) -> Any:
    has_gradient = _is_pixels(smooth) and smooth.requires_grad
    return with_gradient(exact.to(smooth.dtype).view_as(smooth), smooth) if has_gradient else exact
