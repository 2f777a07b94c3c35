"""PA-Attack. Equation numbers are those of Mei et al., arXiv 2602.19418."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_choice, check_number
from ..encoders import Encoder
from ..encoders.identity import fingerprint
from ..files import StrPath
from ..optimization import Objective
from ..prototypes import Prototypes
from .base import EncoderAttack
from .cosine import unit

PA_OPTIONS = ("guidance_weight", "temperature", "attention_layer", "token_weights", "selection")
TOKEN_WEIGHTS = ("auto", "attention", "norm", "uniform")
SELECTIONS = ("farthest", "nearest")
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
    return (weights * (unit(tokens) * direction).sum(-1)).sum(-1)


class PAAttack(EncoderAttack):
    """PA-Attack: prototype-anchored, attention-weighted. The defaults are the paper's Algorithm 1.

    Arguments, beside those of EncoderAttack:
        prototypes: a Prototypes, its file or a bare tensor, made for this encoder.
        steps: one count a stage; the token weights are refreshed between stages.
        guidance_weight: lambda in Eq. 10.
        temperature: T in Eq. 9; by default 1/20 for attention and 2 for norms.
        attention_layer: the block whose attention is read; by default `depth // 2`.
        token_weights: "attention", "norm", "uniform", or "auto" for attention if there is a class token.
        selection: "farthest" or "nearest" prototype.

    Example:
        >>> atk = PAAttack(encoder, prototypes, eps=4/255)
        >>> x_adv = atk(x)  # (B, 3, H, W) in [0, 1]
    """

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
        super().__init__(model, eps, alpha, steps, random_start, **options)
        self.prototypes = Prototypes.of(prototypes)
        self.guidance_weight = guidance_weight
        self.temperature = temperature
        self.attention_layer = attention_layer
        self.token_weights = token_weights
        self.selection = selection
        # The normalisation waits for the call, as set_normalization_used may still come.
        self.check_encoder(self.encoder, normalization=False)

    @staticmethod
    def split_steps(total: int) -> tuple[int, ...]:
        return total // 3, total - total // 3

    def check_encoder(self, encoder: Encoder, normalization: bool = True) -> None:
        check_choice("token_weights", self.token_weights, TOKEN_WEIGHTS)
        check_choice("selection", self.selection, SELECTIONS)
        if check_number("guidance_weight", self.guidance_weight) < 0:
            raise ValueError(f"guidance_weight must not be negative; got {self.guidance_weight}.")
        if self.temperature is not None and check_number("temperature", self.temperature) <= 0:
            raise ValueError(f"temperature must be above 0; got {self.temperature}.")
        weighting = self.weighting(encoder)
        if weighting == "attention":
            encoder.tower.attention_block(self.attention_layer)
        elif self.attention_layer is not None:
            raise ValueError(f"attention_layer has no effect with {weighting} token weights; leave it unset.")
        self.prototypes = Prototypes.of(self.prototypes)
        self.prototypes.check_fits(encoder, normalization=normalization)

    def weighting(self, encoder: Encoder) -> str:
        if self.token_weights != "auto":
            return self.token_weights
        return "attention" if encoder.tower.has_class_token else "norm"

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in PA_OPTIONS}
        return {**super().settings(), **own, "prototypes": fingerprint([self.prototypes.tokens])}

    def objective(self, encoder: Encoder, clean: Tensor) -> Objective:
        return _PrototypeObjective(self, encoder, clean)


class _PrototypeObjective(Objective):
    def __init__(self, attack: PAAttack, encoder: Encoder, clean: Tensor) -> None:
        self._attack = attack
        self._encoder = encoder
        self._clean = clean
        self._clean_tokens = encoder.tokens(clean)
        prototypes = unit(attack.prototypes.tokens.to(clean.device))
        if prototypes.shape[-1] != (width := self._clean_tokens.shape[-1]):
            raise ValueError(f"The prototypes have width {prototypes.shape[-1]}, the tokens {width}; rebuild them.")
        self.prototype_indices = choose_prototypes(unit(self._clean_tokens), prototypes, attack.selection)
        chosen = prototypes[self.prototype_indices].view(len(clean), -1, width)
        self._direction = attack.guidance_weight * chosen - unit(self._clean_tokens)

    def begin_stage(self, stage: int, images: Tensor) -> Tensor:
        """Stage one is weighted by the clean image, not the random start; later ones by the current image."""
        attack, encoder = self._attack, self._encoder
        weighting = attack.weighting(encoder)
        if weighting == "attention":
            attention = encoder.attention(images if stage else self._clean, attack.attention_layer)
            self._weights = softmax_weights(attention, attack.temperature or ATTENTION_TEMPERATURE)
        elif weighting == "norm":
            norms = scaled_norms(encoder.tokens(images) if stage else self._clean_tokens)
            self._weights = softmax_weights(norms, attack.temperature or NORM_TEMPERATURE)
        else:
            self._weights = torch.full_like(self._direction[..., 0], 1 / self._direction.shape[1])
        return self._weights

    def __call__(self, images: Tensor) -> Tensor:
        return weighted_objective(self._encoder.tokens(images), self._direction, self._weights)
