"""The objectives that several attacks share."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ..encoders.session import Reader
from ..optimization import Objective
from ..photos import Photos


def unit(features: Tensor) -> Tensor:
    return F.normalize(features.float(), dim=-1)


def along(features: Tensor, direction: Tensor) -> Tensor:
    """Unit-length features times `direction`: a cosine, or a sum of cosines, for each token."""
    features = features.float()
    return (features * direction).sum(-1) / features.norm(dim=-1).clamp_min(1e-12)


def mean_along(features: Tensor, direction: Tensor) -> Tensor:
    return along(features, direction).view(len(features), -1).mean(1)


class ViewObjective(Objective):
    """`value(features, *targets)` for each view, as one weighted mean a photo. Targets have a row for each view."""

    def __init__(self, reader: Reader, value: Callable[..., Tensor], *targets: Tensor) -> None:
        self.reader = reader
        self.value = value
        self.targets = targets

    def __call__(self, images: Photos) -> Tensor:
        return self.reader.session.score(images, self.reader.read, self.value, self.targets)


class CosineToTarget(Objective):
    """The cosine between any `features(images)` and a fixed unit target, averaged over any tokens."""

    def __init__(self, features: Callable[[Tensor], Tensor], target: Tensor) -> None:
        self._features = features
        self._target = target

    def __call__(self, images: Tensor) -> Tensor:
        return mean_along(self._features(images), self._target)
