"""This project's own attack; docs/method.md gives the reasons for its terms."""

from typing import Any

import torch
from torch import Tensor, nn

from ..encoders import Encoder, Session
from ..files import StrPath
from ..photos import Photos
from ..prototypes import Prototypes
from .cosine import ViewObjective, mean_along, unit
from .guided import GuidedAttack

CENTROID_WEIGHT = 2.5  # against 1 for a token's own value


def mean_token(prototypes: Prototypes) -> Tensor:
    """mu: the mean unit token of the guidance images, which is that of the prototypes, weighted by cluster size."""
    count, width = len(prototypes.tokens), prototypes.tokens.shape[-1]
    clusters = torch.tensor([image.cluster for image in prototypes.guidance] or range(count))
    sizes = clusters.bincount(minlength=count).float()
    return sizes @ prototypes.tokens.view(count, -1, width).mean(1) / sizes.sum()


class CentroidAttack(GuidedAttack):
    """Moves each token away from its own clean value and from the clean image's centroid.

    A language model pools over tokens, so content that only moves from one token to another is not gone.
    Both are measured from the mean token of all images, which carries no content.
    """

    mixes_sizes = True

    def __init__(
        self, model: nn.Module | Encoder, prototypes: Prototypes | StrPath | Tensor, *args: Any, **options: Any
    ) -> None:
        super().__init__(model, prototypes, *args, **options)
        self.check_encoder(self.encoder, normalization=False)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "centroid_weight": CENTROID_WEIGHT}

    def objective(self, session: Session, clean: Photos) -> ViewObjective:
        layers = session.view_layers(clean)
        self.check_width(layers)
        centre = torch.zeros_like(layers[0, :, :1], dtype=torch.float32)  # inner layers have no prototypes
        centre[0] = mean_token(self.prototypes)
        own = unit(unit(layers) - centre)
        away = -own - CENTROID_WEIGHT * unit(own.mean(2, keepdim=True))
        return ViewObjective(session.view_layers, lambda tokens, away: mean_along(unit(tokens) - centre, away), away)
