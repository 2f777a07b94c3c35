"""A reconstruction of VT-Attack (Wang et al., 2024) from the three aims in its abstract. No code was published."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..encoders import Encoder, Session
from ..goals import Goal
from ..optimization import Objective
from ..photos import Photos
from ..prototypes import clustering
from .base import EncoderAttack
from .cosine import ViewObjective, mean_along, unit
from .text import embed_text, text_cosines


def cluster_centres(tokens: Tensor, clusters: int) -> Tensor:
    """For each of a view's (N, d) tokens, the mean of its K-Means cluster."""
    found = clustering.k_means(tokens.cpu().numpy(), min(clusters, len(tokens)), 0, torch.device("cpu"))
    labels = torch.from_numpy(found).to(tokens.device)
    members = (labels[:, None] == labels).float()
    return members @ tokens / members.sum(1, keepdim=True)


class VTAttack(EncoderAttack):
    """A reconstruction: moves tokens from their clean values and clusters, and the embedding from the caption.

    It needs a whole CLIP or SigLIP model. Call it as `atk(x, captions)`, with each image's clean caption.

    Arguments, beside those of EncoderAttack:
        clusters: how many groups an image's tokens form.
        tokenizer: by default the model's own.
    """

    default_steps = 150
    goal = Goal.CAPTION
    mixes_sizes = True

    def __init__(
        self, model: nn.Module | Encoder, *args: Any, clusters: int = 5, tokenizer: Any = None, **options: Any
    ) -> None:
        super().__init__(model, *args, **options)
        self.clusters = check_count("clusters", clusters)
        self._tokenizer = tokenizer
        embed_text(self.encoder, ["a"], tokenizer)  # refuses a model with no text tower now

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "clusters": self.clusters}

    def labelled_objective(self, session: Session, clean: Photos, labels: Sequence[str]) -> Objective:
        if not all(isinstance(label, str) for label in labels):
            raise TypeError("VTAttack takes each image's clean caption, as text, for its label.")
        texts = embed_text(session.encoder, labels, self._tokenizer).to(session.device)
        tokens = session.view_layers(clean).float()
        centres = torch.stack([cluster_centres(view, self.clusters) for view in tokens.flatten(0, 1)]).view_as(tokens)
        texts = texts.repeat_interleave(session.layout(clean).count, 0)[:, None]
        return ViewObjective(session.view_layers_and_embeddings, _three_aims, -unit(tokens) - unit(centres), texts)


def _three_aims(features: Tensor, away: Tensor, texts: Tensor) -> Tensor:
    tokens, embeddings = features.tensor_split([away[0].numel()], 1)
    return mean_along(tokens.reshape(away.shape), away) - text_cosines(embeddings, texts)[:, 0]
