"""The objective that the baselines share."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ..optimization import Objective


def unit(features: Tensor) -> Tensor:
    return F.normalize(features.float(), dim=-1)


class CosineToTarget(Objective):
    """The cosine between `features(images)` and a fixed unit target, averaged over any tokens."""

    def __init__(self, features: Callable[[Tensor], Tensor], target: Tensor) -> None:
        self._features = features
        self._target = target

    def __call__(self, images: Tensor) -> Tensor:
        return (unit(self._features(images)) * self._target).sum(-1).view(len(images), -1).mean(1)
