"""What the victims that run in this process share."""

import copy
import inspect
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import Image
from torch import Tensor, nn

from ...encoders import Encoder, load_processor
from ...files import name_hash
from ...optional import require
from ...preprocessing.processors import TILING_SWITCHES, configured, image_processor_of, processor_size
from ..tasks import Question
from .base import Victim, placement
from .identity import described, model_digest, processor_digest, runs_own_code
from .teacher_forcing import Tokens


class LocalVictim(Victim):
    processor: Any = None  # transformers' own; None for timm and open_clip
    keep_size = True  # False is the paper's protocol: an image of the encoder's size is only normalised

    @abstractmethod
    def pixel_values(self, image: Image.Image) -> Tensor:
        """What this victim's preprocessing gives its vision tower."""

    def identity(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in ("model", "processor", "_memory")}
        own |= {name: model_digest(value) for name, value in own.items() if isinstance(value, nn.Module)}
        return {
            "classes": [_class_digest(kind) for kind in type(self).__mro__],
            "settings": name_hash(described({**own, "keep_size": self.keep_size})),
            "model": model_digest(self.model),
            "processor": None if self.processor is None else processor_digest(self.processor),
        }

    @property
    def gives_logits(self) -> bool:
        """Whether the next three methods describe the function in `loss`, which a subclass may have changed."""
        author = next(each for each in (self, *type(self).__mro__) if "loss" in vars(each))
        return "next_logits" in vars(author)

    def answer_tokens(self, question: Question, answer: str, ends: bool) -> list[Tokens]:
        """The sequences of outputs that give this answer; without `ends`, that begin with it."""
        raise NotImplementedError

    def answer_text(self, question: Question, tokens: Tokens) -> str:
        """The inverse of `answer_tokens`."""
        raise NotImplementedError

    def next_logits(
        self, photos: Sequence[Tensor], questions: Sequence[Question], starts: Sequence[Sequence[Tokens]]
    ) -> list[list[Tensor]]:
        """For each (1, 3, H, W) photo, and each start of an answer to its question: the differentiable logits
        before each token of that start, and after the last."""
        raise NotImplementedError

    def may_change_unseen(self) -> bool:
        processors = [self.processor, getattr(self.processor, "image_processor", None)]
        return runs_own_code(self, *self.model.modules(), *(each for each in processors if each is not None))

    def checked_against(self, encoder: Encoder, keep_size: bool, photo: Image.Image) -> "LocalVictim":
        if not self.runs(encoder):
            return self
        victim = self
        if keep_size != self.keep_size:
            victim = copy.copy(self)
            victim.keep_size = keep_size
        victim._check_reads_as(encoder, photo)
        return victim

    def _check_reads_as(self, encoder: Encoder, photo: Image.Image) -> None:
        name = getattr(self.model, "name_or_path", "") or type(self.model).__name__
        encoder.check_reads_as(photo, self.pixel_values(photo), name)

    def _processor_for(self, size: tuple[int, int]) -> Any:
        """The processor for an image of this height and width."""
        if self.keep_size:
            return self.processor
        images = image_processor_of(self.processor)
        if (own := processor_size(images)) is None and (merged := getattr(images, "merge_size", None)):
            fits = not any(side % (merged * images.patch_size) for side in size)
        else:
            fits = size == own
        switches = (*TILING_SWITCHES, *(("do_resize", "do_center_crop") if fits else ()))
        return configured(self.processor, {name: False for name in switches if getattr(images, name, None)})

    def _on_device(self, inputs: Any) -> dict[str, Any]:
        device, dtype = placement(self.model)
        return {
            name: value.to(device, dtype if value.is_floating_point() else None) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }


def stock_processor(model: Any) -> Any:
    if not getattr(model, "name_or_path", ""):
        raise ValueError(f"This {type(model).__name__} was not loaded by name; pass its processor, with any tokenizer.")
    return load_processor(model)


def whole_processor(model: Any, processor: Any) -> Any:
    """For text and images. An image processor alone is joined with the stock tokenizer."""
    if not hasattr(processor, "tokenizer"):
        stock = stock_processor(model)
        processor = stock if processor is None else processor
    if hasattr(processor, "tokenizer"):
        return processor
    whole = require("transformers", "vlm").AutoProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)
    whole.image_processor, whole.images_kwargs = image_processor_of(processor), {}
    return whole


def _class_digest(kind: type) -> str:
    """With the source of a user's subclass, where Python still has it."""
    if kind.__module__.partition(".")[0] not in ("paattack_plugin", "abc", "builtins"):
        with suppress(OSError, TypeError):
            return name_hash(kind.__qualname__, inspect.getsource(kind))
    return kind.__qualname__
