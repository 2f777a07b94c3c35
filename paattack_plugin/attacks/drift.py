"""Attacks that move one kind of feature: away from its clean value or, in a targeted mode, toward another image's."""

from typing import Any

from torch import Tensor

from ..checks import check_batch, check_pixel_range
from ..encoders import Session
from ..encoders.session import Reader
from ..photos import Photos
from .base import EncoderAttack
from .cosine import ViewObjective, mean_along, unit


class DriftAttack(EncoderAttack):
    """After `set_mode_targeted_by_label()`, call it as `atk(x, target_images)`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.supported_mode = ["default", "targeted"]

    def reader(self, session: Session) -> Reader:
        raise NotImplementedError

    def objective(self, session: Session, clean: Photos) -> ViewObjective:
        reader = self.reader(session)
        return ViewObjective(reader, mean_along, -unit(reader(clean)))

    def labelled_objective(self, session: Session, clean: Photos, labels: Any) -> Any:
        if not self.targeted:
            return self.objective(session, clean)
        targets = self.to_pixels(labels.detach()).clamp(0, 1)
        own, theirs = session.layout(clean), session.layout(targets)
        if own.kind != theirs.kind:
            raise ValueError("This model cuts the target images into other views or patches; resize them to x's size.")
        reader = self.reader(session)
        return ViewObjective(reader, mean_along, unit(reader(targets)))

    def targets(self, images: Tensor, labels: Any) -> Tensor:
        targets = super().targets(images, labels)
        if not isinstance(targets, Tensor) or targets.ndim != 4 or len(targets) != len(images):
            raise ValueError(f"A targeted {self.attack} aims at one image for each: call it as atk(x, target_images).")
        check_batch(targets)
        check_pixel_range(self.to_pixels(targets), "Give the target images in the form of x.", targets.dtype)
        return targets

    def _set_mode_targeted(self, mode: str, quiet: bool) -> None:
        if mode in ("targeted(random)", "targeted(least-likely)"):
            raise ValueError(
                f"{self.attack} knows no classes. Aim it at images with set_mode_targeted_by_label(), "
                "or use WhiteBoxAPGD."
            )
        super()._set_mode_targeted(mode, quiet)
