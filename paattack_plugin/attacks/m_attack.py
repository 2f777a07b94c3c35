"""M-Attack (Li et al., 2025): a targeted attack on surrogate encoders, made to carry over to other models."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import RandomResizedCrop

from ..checks import check_batch, check_pixel_range
from ..encoders import Encoder
from ..encoders.identity import fingerprint
from ..goals import Goal
from ..optimization import Objective
from .base import EncoderAttack
from .cosine import CosineToTarget, unit

CROP_AREA = (0.5, 0.9)
Model = nn.Module | Encoder


def random_crops(images: Tensor, size: Sequence[int]) -> Tensor:
    top, left, height, width = RandomResizedCrop.get_params(images, CROP_AREA, (3 / 4, 4 / 3))
    return F.interpolate(images[..., top : top + height, left : left + width], tuple(size), mode="bilinear")


class MAttack(EncoderAttack):
    """At each step, raises the cosine between the embeddings of a random crop and of one from the target image.

    Arguments, beside those of EncoderAttack:
        models: one or more surrogate encoders, on one device; `surrogates` adds to them.
        target: a (3, H, W) image in [0, 1].
    """

    default_steps = 300
    goal = Goal.TARGET

    def __init__(
        self,
        models: Model | Sequence[Model],
        eps: float = 16 / 255,
        *args: Any,
        target: Tensor | None = None,
        surrogates: Sequence[Model] = (),
        **options: Any,
    ) -> None:
        first, *others = ([models] if isinstance(models, nn.Module | Encoder) else list(models)) + list(surrogates)
        super().__init__(first, eps, *args, **options)
        if not isinstance(target, Tensor):
            raise ValueError("M-Attack is targeted: give the image to imitate, as target=... or --target.")
        if target.ndim != 3:
            raise ValueError(f"The target must be one (3, H, W) image, not of the shape {tuple(target.shape)}.")
        check_batch(target[None])
        check_pixel_range(target, "The target must not be normalised.")
        self._target = target.detach().float()[None]
        self._others = [Encoder.of(model) for model in others]
        self._tuned_others: list[Encoder] = []

    def settings(self) -> dict[str, Any]:
        others = [asdict(encoder.identity(weights=True)) for encoder in self._others]
        return {**super().settings(), "target": fingerprint([self._target]), "surrogates": others}

    @contextmanager
    def running(self, encoder: Encoder, images: Tensor) -> Iterator[Encoder]:
        with ExitStack() as stack:
            run = super().running
            stack.callback(self._tuned_others.clear)
            self._tuned_others += [stack.enter_context(run(other.current(), images)) for other in self._others]
            yield stack.enter_context(run(encoder, images))

    def objective(self, encoder: Encoder, clean: Tensor) -> Objective:
        return _MatchingCrops([encoder, *self._tuned_others], self._target.to(clean.device))


class _MatchingCrops(Objective):
    def __init__(self, encoders: Sequence[Encoder], target: Tensor) -> None:
        self._encoders = encoders
        self._target = target

    def __call__(self, images: Tensor) -> Tensor:
        crops, target = (random_crops(each, images.shape[2:]) for each in (images, self._target))
        cosines = [CosineToTarget(each.embedding, unit(each.embedding(target)))(crops) for each in self._encoders]
        return sum(cosines[1:], cosines[0]) / len(cosines)
