from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..encoders import Encoder
from ..encoders.identity import fingerprint
from ..execution.borrowing import module_modes
from .base import EncoderAttack
from .cosine import CosineToTarget, unit

UNRELATED_WORDS = ("volcano", "spreadsheet", "jellyfish", "saxophone", "galaxy")


class MixAttack(EncoderAttack):
    """Pulls CLIP's image embedding toward the mean text embedding of a few unrelated words.

    It follows the PA-Attack paper's one-line description of MIX.Attack, not that method's own code.

    Arguments, beside those of EncoderAttack:
        words: embedded by the model's text tower, with `tokenizer` or else the model's own.
        text_embeddings: (d,) or (words, d), for a model with no text tower.
    """

    def __init__(
        self,
        model: nn.Module | Encoder,
        *args: Any,
        words: Sequence[str] = UNRELATED_WORDS,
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
        with torch.no_grad(), module_modes(self.model):
            self._target(self.encoder)  # refuses a model with no text tower now

    def settings(self) -> dict[str, Any]:
        given = None if self._text_embeddings is None else fingerprint([self._text_embeddings])
        return {**super().settings(), "words": list(self.words or ()), "text_embeddings": given}

    def objective(self, encoder: Encoder, clean: Tensor) -> CosineToTarget:
        target = self._target(encoder).to(clean.device)
        if len(target) != (width := encoder.embedding(clean[:1]).shape[-1]):
            raise ValueError(
                f"The text embeddings have {len(target)} values and the image embedding {width}. "
                "Both must come from one CLIP model, with its projection."
            )
        return CosineToTarget(encoder.embedding, target)

    def _target(self, encoder: Encoder) -> Tensor:
        embeddings = self._text_embeddings
        if embeddings is None:
            embeddings = encoder.tower.embed_text(self.words or (), self._tokenizer)
        return unit(unit(torch.atleast_2d(embeddings.detach())).mean(0))
