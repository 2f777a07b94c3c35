"""What trained and zero-shot classifiers share: their preprocessing, answers and loss."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ...encoders import Encoder
from ...gradients import with_gradient
from ...images import nearest_levels, to_pillow, to_tensor
from ...optional import require
from ...preprocessing.processors import configured, differentiable, image_processor_of, processor_size
from ...preprocessing.rounding import is_rounded
from ..tasks import Question
from .base import LARGEST_BATCH, USUAL_BATCH, placement
from .local import LocalVictim, stock_processor, whole_processor
from .teacher_forcing import Tokens
from .wrappers import is_timm, resizes

Classes = tuple[str, ...]


class _Classifying(LocalVictim):  # its name is part of every stored identity
    _unused_in_answering = ("__call__", "forward", "inputs", "pixel_values")

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self._memory: dict[Classes | str, Any] = {}  # what has been worked out, mostly for each list of classes
        inner = self._inner
        is_wrapper_alone = inner is not model and processor is None and not getattr(inner, "name_or_path", "")
        if not (is_timm(inner) or is_open_clip(inner) or is_wrapper_alone):
            self.processor = (
                whole_processor(inner, processor) if is_zero_shot(inner) else processor or stock_processor(inner)
            )

    @property
    def _inner(self) -> Any:
        """The model, less a user's wrapper."""
        return self.model

    @abstractmethod
    def _logits(self, inputs: dict[str, Any], classes: Classes) -> Tensor: ...

    @abstractmethod
    def _names(self, classes: Classes) -> list[str]:
        """The answer that each logit stands for."""

    def prompt(self, question: Question) -> str:
        return ""

    def checked_against(self, encoder: Encoder, keep_size: bool, photo: Image.Image) -> LocalVictim:
        self._memory = {}  # the model may have been trained since
        return super().checked_against(encoder, keep_size, photo)

    def prompts_at_once(self, image: Image.Image, question: Question, max_new_tokens: int) -> int:
        return USUAL_BATCH if placement(self.model)[0].type == "cpu" else LARGEST_BATCH

    def answer(self, images: list[Image.Image], questions: Sequence[Question], max_new_tokens: int) -> Sequence[str]:
        classes = self._classes(questions)
        with torch.no_grad(), self.holding_model():
            logits = self._batched_logits([self._inputs(image) for image in images], classes)
        return [self._names(classes)[index] for index in logits.argmax(1).tolist()]

    def loss(self, photo: Tensor, questions: Sequence[Question]) -> Tensor:
        classes = self._classes(questions)
        labels = [self._names(classes).index(question.references[0]) for question in questions]
        return -self.logits([photo], classes)[0].float().log_softmax(0)[labels].mean().to(photo.device)

    def logits(self, photos: Sequence[Tensor], classes: Classes = ()) -> Tensor:
        """Differentiable, for (1, 3, H, W) photos in [0, 1]. Only a zero-shot model needs the classes."""
        with self.holding_model():
            return self._batched_logits([self._differentiable_inputs(photo) for photo in photos], classes)

    def answer_tokens(self, question: Question, answer: str, ends: bool) -> list[Tokens]:
        return [(index,) for index, name in enumerate(self._names(question.options)) if name == answer]

    def answer_text(self, question: Question, tokens: Tokens) -> str:
        return self._names(question.options)[tokens[0]]

    def next_logits(
        self, photos: Sequence[Tensor], questions: Sequence[Question], starts: Sequence[Sequence[Tokens]]
    ) -> list[list[Tensor]]:
        return [[row] for row in self.logits(photos, self._classes(questions)).split(1)]

    def pixel_values(self, image: Image.Image) -> Tensor:
        return self._inputs(image)["pixel_values"]

    def _check_reads_as(self, encoder: Encoder, photo: Image.Image) -> None:
        if self._inner is self.model:  # a wrapper's own steps cannot be compared
            super()._check_reads_as(encoder, photo)

    def _classes(self, questions: Sequence[Question]) -> Classes:
        classes = questions[0].options
        if not all(q.options == classes and q.references and q.references[0] in classes for q in questions):
            raise ValueError(
                f"{type(self.model).__name__} only classifies, so it takes --classes. For the other tasks, "
                "name a vision-language model with --victim."
            )
        return classes

    def _batched_logits(self, rows: list[dict[str, Any]], classes: Classes) -> Tensor:
        """A wrapper that resizes gets photos of many sizes."""
        runs = [list(run) for _, run in groupby(rows, lambda row: row["pixel_values"].shape)]
        batches = ({name: torch.cat([row[name] for row in run]) for name in run[0]} for run in runs)
        return torch.cat([self._logits(self._on_device(batch), classes) for batch in batches])

    def _inputs(self, image: Image.Image) -> dict[str, Any]:
        size = (image.height, image.width)
        if self._takes_as_is(size):
            return {"pixel_values": to_tensor(image)[None]}
        if self.processor is not None:
            return dict(image_processor_of(self._processor_for(size))([image], return_tensors="pt"))
        transform, only_normalises = self._transform(size)
        return {"pixel_values": transform(to_tensor(image) if only_normalises else image)[None]}

    def _differentiable_inputs(self, photo: Tensor) -> dict[str, Any]:
        size = (photo.shape[2], photo.shape[3])
        if self._takes_as_is(size):
            smooth = photo
        elif self.processor is not None:
            return differentiable(self._processor_for(size), photo, is_rounded())
        else:
            with torch.autocast(photo.device.type, enabled=False):
                smooth = self._transform(size)[0](photo[0])[None]
        if not is_rounded():
            return {"pixel_values": smooth}
        exact = self.pixel_values(to_pillow(nearest_levels(photo[0]))).to(smooth)
        return {"pixel_values": with_gradient(exact, smooth)}

    def _takes_as_is(self, size: tuple[int, int]) -> bool:
        """Whether the model is a wrapper that needs such a photo neither resized nor cropped."""
        if (inner := self._inner) is self.model:
            return False
        if self.processor is None and not is_timm(inner):  # nothing says how to resize for it
            return True
        own = _timm_transform(inner)[0] if is_timm(inner) else processor_size(image_processor_of(self.processor))
        if "resizes" not in self._memory:
            with self.holding_model():
                self._memory["resizes"] = resizes(self.model, inner, own or size)
        return self._memory["resizes"] or (not self.keep_size and size == own)

    def _processor_for(self, size: tuple[int, int]) -> Any:
        processor = super()._processor_for(size)
        return processor if self._inner is self.model else configured(processor, {"do_normalize": False})

    def _transform(self, size: tuple[int, int]) -> tuple[Any, bool]:
        """timm's or open_clip's own, which takes a Pillow image or a tensor; and whether it only normalises."""
        inner = self._inner
        own_size, transform = (_timm_transform if is_timm(inner) else _open_clip_transform)(inner)
        if inner is not self.model:
            del transform.transforms[-1]  # a wrapper normalises by itself
        elif not self.keep_size and size == own_size:
            return transform.transforms[-1], True
        return transform, False


def is_zero_shot(model: nn.Module) -> bool:
    both = is_open_clip(model) or (hasattr(model, "get_text_features") and hasattr(model, "get_image_features"))
    return both and hasattr(model, "logit_scale")


def is_open_clip(model: nn.Module) -> bool:
    return hasattr(model, "encode_image") and hasattr(model, "encode_text")


def _timm_transform(model: Any) -> tuple[tuple[int, ...], Any]:
    from timm.data import create_transform, resolve_model_data_config

    config = resolve_model_data_config(model)
    # The configuration keeps the checkpoint's size when the model is built for another.
    size = tuple(getattr(getattr(model, "patch_embed", None), "img_size", None) or config["input_size"][1:])
    return size, create_transform(**{**config, "input_size": (3, *size)})


def _open_clip_transform(model: Any) -> tuple[tuple[int, ...], Any]:
    open_clip = require("open_clip", "open_clip")
    size = model.visual.image_size
    size = (size, size) if isinstance(size, int) else tuple(size)
    config = open_clip.transform.PreprocessCfg(**{**open_clip.get_model_preprocess_cfg(model), "size": size})
    return size, open_clip.transform.image_transform_v2(config, is_train=False)
