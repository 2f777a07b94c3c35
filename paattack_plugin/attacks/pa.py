"""PA-Attack. Equation numbers are those of Mei et al., arXiv 2602.19418."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..encoders import Encoder, Session
from ..files import StrPath
from ..optimization import Objective
from ..options import PA_OPTIONS, check_values, deciding_values
from ..photos import Photos
from ..preprocessing.framing import Size
from ..prototypes import Prototypes
from .cosine import ViewObjective, along, unit
from .guided import GuidedAttack

ATTENTION_TEMPERATURE = 1 / 20
NORM_TEMPERATURE = 2.0


def choose_prototypes(clean: Tensor, prototypes: Tensor, selection: str) -> Tensor:
    """Eq. 5, from unit-length (B, N, d) tokens and (K, N, d) or pooled (K, d) prototypes."""
    cosines = torch.einsum("bnd,knd->bk" if prototypes.ndim == 3 else "bnd,kd->bk", clean, prototypes)
    return cosines.argmin(1) if selection == "farthest" else cosines.argmax(1)


def softmax_weights(scores: Tensor, temperature: float) -> Tensor:
    """Eq. 9."""
    return (scores.float() / temperature).softmax(-1)


def scaled_norms(tokens: Tensor) -> Tensor:
    """What stands in for attention without a class token: the norms, scaled to [0, 1] in each image."""
    norms = tokens.float().norm(dim=-1)
    low, high = norms.aminmax(dim=-1, keepdim=True)
    return (norms - low) / (high - low).clamp_min(1e-12)


def weighted_objective(tokens: Tensor, direction: Tensor, weights: Tensor) -> Tensor:
    """Eq. 10. With unit v and p, -cos(v, v') + lambda cos(v', p) is unit v' times (lambda p - v)."""
    return (weights * along(tokens, direction).mean(1)).sum(-1)  # the mean is over layers, mostly one


def on_grid(prototypes: Tensor, own: Size, grid: Size) -> Tensor:
    """(K, N, d) prototypes stretched over the grid of a model that takes any size."""
    maps = F.interpolate(prototypes.mT.unflatten(2, own), grid, mode="bilinear", antialias=True)
    return maps.flatten(2).mT


class PAAttack(GuidedAttack):
    """PA-Attack: prototype-anchored, attention-weighted. The defaults are the paper's Algorithm 1.

    Arguments, beside those of EncoderAttack:
        prototypes: a Prototypes, its file or a bare tensor, made for this encoder.
        steps: one count a stage, or a total to split as the paper does. Token weights are refreshed between stages.
        guidance_weight: lambda in Eq. 10.
        temperature: T in Eq. 9; by default 1/20 for attention and 2 for norms.
        attention_layer: the block whose attention is read; by default `depth // 2`.
        token_weights: "attention", "norm", "uniform", or "auto" for attention if there is a class token.
        selection: "farthest" or "nearest" prototype.

    Example:
        >>> atk = PAAttack(encoder, prototypes, eps=4/255)
        >>> x_adv = atk(x)  # (B, 3, H, W) in [0, 1]
    """

    mixes_sizes = True

    def __init__(
        self,
        model: nn.Module | Encoder,
        prototypes: Prototypes | StrPath | Tensor,
        eps: float = 4 / 255,
        alpha: float | None = 1 / 255,
        steps: int | Sequence[int] = (50, 100),
        random_start: bool = True,
        *,
        guidance_weight: float = 1.0,
        temperature: float | None = None,
        attention_layer: int | None = None,
        token_weights: str = "auto",
        selection: str = "farthest",
        **options: Any,
    ) -> None:
        super().__init__(model, prototypes, eps, alpha, steps, random_start, **options)
        self.guidance_weight = guidance_weight
        self.temperature = temperature
        self.attention_layer = attention_layer
        self.token_weights = token_weights
        self.selection = selection
        self.check_encoder(self.encoder, normalization=False)

    @staticmethod
    def split_steps(total: int) -> tuple[int, ...]:
        first = max(1, total // 3)
        return (first, total - first) if total > 1 else (total,)

    def check_encoder(self, encoder: Encoder, normalization: bool = True) -> None:
        check_values(self, PA_OPTIONS)
        weighting = self.weighting(encoder)
        if weighting == "attention":
            encoder.tower.attention_block(self.attention_layer)
        elif self.attention_layer is not None:
            raise ValueError(f"attention_layer has no effect with {weighting} token weights; leave it unset.")
        super().check_encoder(encoder, normalization)

    def weighting(self, encoder: Encoder) -> str:
        if self.token_weights != "auto":
            return self.token_weights
        return "attention" if encoder.tower.has_class_token else "norm"

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), **deciding_values(self, PA_OPTIONS)}

    def objective(self, session: Session, clean: Photos) -> Objective:
        return _PrototypeObjective(self, session, clean)


class _PrototypeObjective(Objective):
    """One prototype a photo, chosen on its whole-image view and applied to each. Weights add up to 1 in a view."""

    def __init__(self, attack: PAAttack, session: Session, clean: Photos) -> None:
        self._attack = attack
        self._session = session
        self._clean = clean
        layers, layout, tower = session.view_layers(clean), session.layout(clean), session.tower
        attack.check_width(layers)
        self._clean_norms = scaled_norms(layers[:, 0])
        prototypes = attack.prototypes.tokens.to(session.device)
        if prototypes.ndim == 3 and tower.size and layout.grid and layout.grid != tower.grid(tower.size):
            prototypes = on_grid(prototypes, tower.grid(tower.size), layout.grid)
        prototypes, layers = unit(prototypes), unit(layers)
        whole = layers[layout.whole :: layout.count, 0]
        self.prototype_indices = choose_prototypes(whole, prototypes, attack.selection)
        chosen = prototypes[self.prototype_indices].view(len(whole), -1, layers.shape[-1])
        self._direction = -layers
        self._direction[:, 0] += attack.guidance_weight * chosen.repeat_interleave(layout.count, 0)

    def begin_stage(self, stage: int, images: Photos) -> Tensor:
        """Stage one is weighted by the clean image, not the random start; later ones by the current image."""
        attack, session = self._attack, self._session
        weighting = attack.weighting(session.encoder)
        if weighting == "attention":
            attention = session.attention(images if stage else self._clean, attack.attention_layer)
            temperature = attack.temperature or ATTENTION_TEMPERATURE
            self._weights = softmax_weights(attention.reshape_as(self._clean_norms), temperature)
        elif weighting == "norm":
            norms = scaled_norms(session.view_layers(images)[:, 0]) if stage else self._clean_norms
            self._weights = softmax_weights(norms, attack.temperature or NORM_TEMPERATURE)
        else:
            self._weights = torch.full_like(self._clean_norms, 1 / self._clean_norms.shape[1])
        return self._weights.unflatten(0, (-1, session.layout(images).count)).flatten(1)

    def __call__(self, images: Photos) -> Tensor:
        return ViewObjective(self._session.view_layers, weighted_objective, self._direction, self._weights)(images)
