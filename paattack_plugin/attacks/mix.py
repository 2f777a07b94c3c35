from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..encoders import Encoder, Session
from ..encoders.identity import fingerprint
from ..photos import Photos
from .base import EncoderAttack
from .cosine import ViewObjective
from .text import embed_text, text_cosines

WORDS = ("coconut", "dog", "spaceship")


def first_word_likelihood(cosines: Tensor) -> Tensor:
    """Minus the cross-entropy of the unscaled cosines, with the first word as the label. A lone word has no rival."""
    return (cosines.log_softmax(1) if cosines.shape[1] > 1 else cosines)[:, 0]


class MixAttack(EncoderAttack):
    """MIX.Attack (Tu et al., 2023): makes CLIP prefer one unrelated word to the others.

    Arguments, beside those of EncoderAttack:
        words: the first is the label. The model's text tower embeds them, with `tokenizer` or else its own.
        text_embeddings: (words, d), for a model with no text tower.
    """

    default_steps = 1000
    mixes_sizes = True

    def __init__(
        self,
        model: nn.Module | Encoder,
        *args: Any,
        words: Sequence[str] = WORDS,
        tokenizer: Any = None,
        text_embeddings: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, *args, **options)
        if isinstance(words, str) or not words:
            raise ValueError(f"words must be a list of one or more words, not {words!r}.")
        self.words = tuple(words) if text_embeddings is None else None
        self._tokenizer = tokenizer
        self._text_embeddings = text_embeddings
        self._texts(self.encoder)  # refuses a model with no text tower now

    def settings(self) -> dict[str, Any]:
        given = None if self._text_embeddings is None else fingerprint([self._text_embeddings])
        own = {"objective": "cross-entropy", "words": list(self.words or ()), "text_embeddings": given}
        return {**super().settings(), **own}

    def objective(self, session: Session, clean: Photos) -> ViewObjective:
        texts = self._texts(session.encoder).to(session.device)
        return ViewObjective(session.view_embeddings, lambda images: first_word_likelihood(text_cosines(images, texts)))

    def _texts(self, encoder: Encoder) -> Tensor:
        if self._text_embeddings is None:
            return embed_text(encoder, self.words or (), self._tokenizer)
        return torch.atleast_2d(self._text_embeddings.detach())
