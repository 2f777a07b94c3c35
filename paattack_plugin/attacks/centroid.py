"""This project's own attack; docs/method.md gives the reasons for its terms."""

from typing import Any

import torch
from torch import Tensor, nn

from ..encoders import Encoder, Session
from ..files import StrPath
from ..photos import Photos
from ..prototypes import Prototypes
from .cosine import ViewObjective, unit
from .guided import GuidedAttack

BANDWIDTH = 0.2  # the fall in cosine at which a token counts 1/e as much toward another's centroid
SOFTNESS = 0.12  # of the maximum over tokens
MOST_CENTROIDS = 256  # of a view, so that time and memory stay linear in its tokens
_GOLDEN_RATIO = 0.618034
_OWN_SHARE = 1e-9  # of a token in its own centroid, for a view that has no other token


def mean_token(prototypes: Prototypes) -> Tensor:
    """mu: the mean unit token of the guidance images, which is that of the prototypes, weighted by cluster size."""
    count, width = len(prototypes.tokens), prototypes.tokens.shape[-1]
    clusters = torch.tensor([image.cluster for image in prototypes.guidance] or range(count))
    sizes = clusters.bincount(minlength=count).float()
    return sizes @ prototypes.tokens.view(count, -1, width).mean(1) / sizes.sum()


def anchors(tokens: int, device: torch.device) -> Tensor:
    """The tokens that get a centroid: one from each equal run. A fixed stride would meet the same few columns."""
    count = min(tokens, MOST_CENTROIDS)
    runs = torch.arange(count + 1, device=device)
    edges = runs * tokens // count
    return edges[:-1] + ((runs[:-1] * _GOLDEN_RATIO).frac() * edges.diff()).long()


def local_centroids(contents: Tensor) -> tuple[Tensor, Tensor]:
    """What each anchor shares with the tokens like it, and its weight: a small object counts as much as the sky."""
    chosen = anchors(contents.shape[-2], contents.device)
    likeness = (contents[..., chosen, :] @ contents.mT).sub_(1).div_(BANDWIDTH).exp_()
    weights = 1 / likeness.sum(-1)
    likeness.scatter_(-1, chosen[:, None].expand(*weights.shape, 1), _OWN_SHARE)
    return unit(likeness @ contents), weights / weights.sum(-1, keepdim=True)


def resemblance(contents: Tensor, centroids: Tensor, weights: Tensor) -> Tensor:
    """For each view, the weighted mean over centroids of a soft maximum of their cosines to the tokens."""
    nearest = SOFTNESS * ((centroids @ contents.mT) / SOFTNESS).logsumexp(-1)
    return (weights * nearest).sum(-1).mean(1)  # the mean is over layers, mostly one


class CentroidAttack(GuidedAttack):
    """Leaves no token that resembles any of the clean image's local centroids.

    A language model pools over tokens, so content that only moves from one token to another is not gone.
    Tokens are measured from the mean token of all images, which carries no content.
    """

    mixes_sizes = True

    def __init__(
        self, model: nn.Module | Encoder, prototypes: Prototypes | StrPath | Tensor, *args: Any, **options: Any
    ) -> None:
        super().__init__(model, prototypes, *args, **options)
        self.check_encoder(self.encoder, normalization=False)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "bandwidth": BANDWIDTH, "softness": SOFTNESS, "centroids": MOST_CENTROIDS}

    def objective(self, session: Session, clean: Photos) -> ViewObjective:
        layers = session.view_layers(clean)
        self.check_width(layers)
        centre = torch.zeros_like(layers[0, :, :1], dtype=torch.float32)  # inner layers have no prototypes
        centre[0] = mean_token(self.prototypes)

        def contents(tokens: Tensor) -> Tensor:
            return unit(unit(tokens) - centre)

        def value(tokens: Tensor, centroids: Tensor, weights: Tensor) -> Tensor:
            return -resemblance(contents(tokens), centroids, weights)

        return ViewObjective(session.view_layers, value, *local_centroids(contents(layers)))
