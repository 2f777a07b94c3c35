"""One object for the attack and the victim, so that both meet the same defence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from PIL import Image
from torch import Tensor

from ..checks import check_batch
from ..gradients import with_gradient
from ..images import nearest_levels, to_pillow, to_tensor
from .built_in import BuiltIn
from .draws import drawn
from .own import OwnFunction
from .pillow import OnPillow
from .probing import BatchFunction

DefenceSpec: TypeAlias = "str | Defence | BatchFunction | Sequence[DefenceSpec] | None"


class Defence:
    """What a deployed model does to a photo first. It takes and gives 8-bit photos of one size.

    Arguments:
        apply: a function of a (B, 3, H, W) batch in [0, 1]. It gives the value.
        smooth: a like function, whose gradient is used. Without it that is `apply`'s own, or else the identity's.

    Example:
        >>> Defence(lambda photos: (photos * 7).round() / 7)
        >>> Defence.of(["jpeg:75", "blur:1.0"])
    """

    def __init__(self, apply: BatchFunction, smooth: BatchFunction | None = None) -> None:
        self._parts: list[BuiltIn | OwnFunction] = [OwnFunction(apply, smooth)]

    @classmethod
    def from_pillow(
        cls, function: Callable[[Image.Image], Image.Image], smooth: BatchFunction | None = None
    ) -> Defence:
        """From a function of one RGB image. `smooth` still takes a batch."""
        return cls(OnPillow(function), smooth)

    @staticmethod
    def of(spec: DefenceSpec) -> Defence | None:
        """From a name such as "jpeg:75", a Defence, a function of a batch, or a sequence of these in order."""
        if spec is None or isinstance(spec, Defence):
            return spec
        if callable(spec):
            return Defence(spec)
        if not isinstance(spec, Sequence) or isinstance(spec, bytes):
            raise TypeError(f"A defence is a name such as 'jpeg:75', a function, or a list of these; got {spec!r}.")
        defence = Defence.__new__(Defence)
        if isinstance(spec, str):
            defence._parts = [BuiltIn(spec)]
        else:
            defence._parts = [part for each in filter(None, map(Defence.of, spec)) for part in each._parts]
        return defence if defence._parts else None

    def __call__(self, photos: Tensor) -> Tensor:
        """The real value, with the best gradient. Each photo takes a draw of its own from the global generators."""
        check_batch(photos)
        if len(photos) == 0:
            return photos
        defended = _as_file(photos.float())
        for part in self._parts:
            defended = _as_file(part(defended))
        return defended.to(photos.dtype)

    @torch.no_grad()
    def on_image(self, image: Image.Image, seed: int = 0) -> Image.Image:
        """What a victim gets."""
        with drawn(seed):
            return to_pillow(nearest_levels(self(to_tensor(image.convert("RGB"))[None]))[0])

    @property
    def name(self) -> str:
        return " + ".join(part.name for part in self._parts)

    @property
    def is_random(self) -> bool:
        return any(part.is_random for part in self._parts)

    @property
    def gradient(self) -> str:
        """The roughest of its parts' gradients: "identity", "smooth" (a stand-in's) or "exact"."""
        return min((part.gradient for part in self._parts), key=("identity", "smooth", "exact").index)

    @property
    def hides_gradient(self) -> bool:
        """Whether a part of the user's own has only the identity's. For the built-in `bits`, that is the best."""
        return any(isinstance(part, OwnFunction) and part.gradient == "identity" for part in self._parts)

    def settings(self) -> dict[str, Any]:
        """All that decides what it does, as JSON values. A user's function is tried anew at each call."""
        fingerprints = " ".join(filter(None, (part.fingerprint() for part in self._parts)))
        settings = {"name": self.name, "gradient": self.gradient, "random": self.is_random}
        return settings | ({"fingerprint": fingerprints} if fingerprints else {})

    def __repr__(self) -> str:
        return f"Defence({self.name})"


def _as_file(photos: Tensor) -> Tensor:
    return with_gradient(nearest_levels(photos) / 255, photos)
