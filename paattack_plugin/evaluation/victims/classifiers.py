"""Image classifiers, trained or zero-shot, as victims that answer with a class's name."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...defences import drawn
from ...optional import require
from ..tasks.class_words import class_words
from .base import placement
from .class_names import Output, match_classes, outputs_of
from .classifying import Classes, _Classifying, is_open_clip, is_zero_shot
from .identity import described
from .wrappers import classifier_in, without_parallel

Template = str | Callable[[str], str]
_TEXTS_AT_ONCE = 256
_CLIP_VOCABULARY = 49408


class ClassifierVictim(_Classifying):
    """A timm or transformers classifier, or your own module around one. It answers with its top class of all.

    Arguments:
        processor: a transformers model's image processor, if not the stock one.
        labels: the name of each output, in order, if the model does not carry the names that you use.
    """

    def __init__(self, model: Any, processor: Any = None, labels: Sequence[str] | None = None) -> None:
        if not is_classifier(model):
            raise TypeError(f"{type(model).__name__} is no timm or transformers image classifier, nor holds just one.")
        super().__init__(without_parallel(model), processor)
        self.labels = None if labels is None else list(labels)
        if self._inner is self.model:  # a wrapper's outputs are counted when it runs
            self._check_outputs(len(outputs_of(self.model)))

    @property
    def _inner(self) -> Any:
        return classifier_in(self.model)

    def numbered(self, photo: Tensor) -> "ClassifierVictim":
        """A copy that calls each class by its index. They are counted on `photo`."""
        victim = copy.copy(self)
        with torch.no_grad(), drawn(0):
            victim.labels, victim._memory = list(map(str, range(self.logits([photo]).shape[1]))), {}
        return victim

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "config": described(getattr(self._inner, "pretrained_cfg", None))}

    def _logits(self, inputs: dict[str, Any], classes: Classes) -> Tensor:
        by_name = self.processor is not None and self._inner is self.model
        output = self.model(**inputs) if by_name else self.model(inputs["pixel_values"])
        logits = getattr(output, "logits", output)
        if classes and logits.shape[1] != len(self._names(classes)):
            self._check_outputs(logits.shape[1])
            raise ValueError(f"{type(self.model).__name__} changes its classifier's outputs; name them with labels=.")
        return logits

    def _check_outputs(self, count: int) -> None:
        if self.labels is not None and len(self.labels) != count:
            name = type(self.model).__name__
            raise ValueError(f"{name} has {count} outputs, and there are {len(self.labels)} labels.")

    def _names(self, classes: Classes) -> list[str]:
        if classes not in self._memory:
            outputs = outputs_of(self._inner) if self.labels is None else list(map(Output, self.labels))
            named = dict(zip(match_classes(classes, outputs, type(self.model).__name__), classes, strict=True))
            self._memory[classes] = [
                named.get(index, f"{output.label or index} (not among the classes)")
                for index, output in enumerate(outputs)
            ]
        return self._memory[classes]


class ZeroShotVictim(_Classifying):
    """A CLIP, SigLIP or open_clip model, which picks the class whose text lies nearest to the image.

    Arguments:
        processor: a transformers model's processor, if not the stock one.
        templates: each makes a sentence of a class's name. Their embeddings are averaged.
        names: the words for classes whose own names are not, such as {"0": "airplane"}.
        tokenizer: for an open_clip model that has a vocabulary of its own.
    """

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        templates: Sequence[Template] = ("a photo of a {}.",),
        names: Mapping[str, str] | None = None,
        tokenizer: Any = None,
    ) -> None:
        if not is_zero_shot(model):
            raise TypeError(f"{type(model).__name__} does not embed both images and text, as CLIP does.")
        super().__init__(model, processor)
        listed = [templates] if isinstance(templates, str) else templates
        self.templates = [each if isinstance(each, str) else each("{}") for each in listed]
        if not self.templates or not all("{}" in each for each in self.templates):
            raise ValueError('Each template needs a {} for the class, as in "a photo of a {}.".')
        self.names, self.tokenizer = dict(names or {}), tokenizer
        if is_open_clip(model) and tokenizer is None and getattr(model, "vocab_size", None) != _CLIP_VOCABULARY:
            raise ValueError("This model has its own vocabulary; pass tokenizer=open_clip.get_tokenizer(name).")

    def may_change_unseen(self) -> bool:
        return self.tokenizer is not None or super().may_change_unseen()

    def _names(self, classes: Classes) -> list[str]:
        return list(classes)

    def _logits(self, inputs: dict[str, Any], classes: Classes) -> Tensor:
        if classes not in self._memory:
            self._memory[classes] = self._class_embeddings(classes)
        if self.processor is None:
            image = self.model.encode_image(inputs["pixel_values"])
        else:
            image = self.model.get_image_features(**inputs, return_dict=True).pooler_output
        return self.model.logit_scale.float().exp() * F.normalize(image.float()) @ self._memory[classes].T

    @torch.inference_mode(False)
    @torch.no_grad()
    def _class_embeddings(self, classes: Classes) -> Tensor:
        words = class_words([self.names.get(name, name) for name in classes])
        texts = [template.replace("{}", word) for word in words for template in self.templates]
        parts = [self._embed(texts[start : start + _TEXTS_AT_ONCE]) for start in range(0, len(texts), _TEXTS_AT_ONCE)]
        return F.normalize(F.normalize(torch.cat(parts).float()).unflatten(0, (len(words), -1)).mean(1))

    def _embed(self, texts: list[str]) -> Tensor:
        if self.processor is None:
            open_clip = require("open_clip", "open_clip")
            tokenizer = self.tokenizer or open_clip.SimpleTokenizer(context_length=self.model.context_length)
            return self.model.encode_text(tokenizer(texts).to(placement(self.model)[0]))
        length = self.model.config.text_config.max_position_embeddings  # SigLIP reads the last position
        tokens = self.processor.tokenizer(
            texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        return self.model.get_text_features(**self._on_device(tokens), return_dict=True).pooler_output


def is_classifier(model: nn.Module) -> bool:
    return classifier_in(model) is not None
