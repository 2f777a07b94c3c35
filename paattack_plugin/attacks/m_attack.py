"""M-Attack (Li et al., 2025): a targeted attack on surrogate encoders, made to carry over to other models."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import RandomResizedCrop

from ..checks import check_batch, check_pixel_range
from ..encoders import Encoder, Session
from ..encoders.identity import fingerprint
from ..goals import Goal
from ..optimization import Objective
from ..photos import size_of
from .base import EncoderAttack
from .cosine import mean_along, unit

CROP_AREA = (0.5, 0.9)
Model = nn.Module | Encoder


def random_crop(like: Tensor, size: Sequence[int]) -> Callable[[Tensor], Tensor]:
    top, left, height, width = RandomResizedCrop.get_params(like, CROP_AREA, (3 / 4, 4 / 3))
    return lambda images: F.interpolate(
        images[..., top : top + height, left : left + width], tuple(size), mode="bilinear"
    )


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
        self._other_sessions: list[Session] = []

    def settings(self) -> dict[str, Any]:
        others = [asdict(encoder.identity(weights=True)) for encoder in self._others]
        for other in others:
            del other["activation"]  # earlier folders lack it, and must still compare equal
        defences = [encoder.defence and encoder.defence.settings() for encoder in self._others]
        own = {"surrogate_defences": defences if any(defences) else None}
        return {**super().settings(), "target": fingerprint([self._target]), "surrogates": others, **own}

    @contextmanager
    def borrowing(self, encoder: Encoder) -> Iterator[Session]:
        with ExitStack() as stack:
            borrow = super().borrowing
            stack.callback(self._other_sessions.clear)
            self._other_sessions += [stack.enter_context(borrow(other.current())) for other in self._others]
            yield stack.enter_context(borrow(encoder))

    def objective(self, session: Session, clean: Tensor) -> Objective:
        for other in self._other_sessions:
            other.check_wrapper(clean)
        return _MatchingCrops([session, *self._other_sessions], self._target.to(clean.device))


class _MatchingCrops(Objective):
    """A defence meets the whole photo, so the crops are taken after it."""

    def __init__(self, sessions: Sequence[Session], target: Tensor) -> None:
        self._sessions = sessions
        self._target = target

    def __call__(self, images: Tensor) -> Tensor:
        crop, crop_target = (random_crop(each, size_of(images)) for each in (images, self._target))
        cosines = []
        for session in self._sessions:
            plain, (defended,) = session.undefended(), session.defended(images)
            cosines.append(
                mean_along(plain.embedding(crop(defended)), unit(plain.embedding(crop_target(self._target))))
            )
        return torch.stack(cosines).mean(0)
