"""How likely a transformers model finds a given answer."""

import inspect
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

import torch
from torch import Tensor

from ..tasks import Question
from .batching import PER_TOKEN
from .dialects import BLIP_CAPTIONER, BLIP_VQA, dialect_of, is_encoder_decoder

Tokens = tuple[int, ...]


def spellings(question: Question, reference: str) -> tuple[str, ...]:
    """The ways of saying a reference that score alike. To make only "yes" unlikely leaves a chat model its "Yes"."""
    option = dict(zip(ascii_uppercase, question.options, strict=False)).get(reference)
    texts = [reference] if option is None else [reference, option]
    cased = (case(text[0]) + text[1:] for text in texts for case in (str, str.upper, str.lower))
    return tuple(dict.fromkeys(cased))


def cross_entropy(model: Any, inputs: dict[str, Any], answers: Sequence[Tokens]) -> Tensor:
    """Per token, of an answer that counts in any of its spellings. `inputs` hold one prompt."""
    starts = dict.fromkeys(tokens[:-1] for tokens in answers)
    predicted = {start: _logits(model, inputs, start)[0, -len(start) - 1 :].float().log_softmax(-1) for start in starts}
    likelihoods = [predicted[tokens[:-1]][range(len(tokens)), list(tokens)].sum() for tokens in answers]
    return -torch.stack(likelihoods).logsumexp(0) / len(answers[0])


def _logits(model: Any, inputs: dict[str, Any], start: Tokens) -> Tensor:
    """The last positions predict each token of `start`, and the one after it."""
    dialect, prompt = dialect_of(model), inputs["input_ids"]
    if dialect is BLIP_VQA:  # its own forward pass returns no logits
        image = model.vision_model(pixel_values=inputs["pixel_values"])[0]
        question = model.text_encoder(input_ids=prompt, encoder_hidden_states=image)[0]
        answer = prompt.new_tensor([[model.decoder_start_token_id, *start]])
        return model.text_decoder(input_ids=answer, encoder_hidden_states=question).logits
    if dialect is BLIP_CAPTIONER:
        text = prompt.new_tensor([[model.config.text_config.bos_token_id, *prompt[0, 1:-1].tolist(), *start]])
        return model(pixel_values=inputs["pixel_values"], input_ids=text).logits
    if is_encoder_decoder(model):
        first = getattr(model, "language_model", model).generation_config.decoder_start_token_id
        return model(**inputs, decoder_input_ids=prompt.new_tensor([[first, *start]])).logits
    added = {
        "input_ids": start,
        "attention_mask": [1] * len(start),
        "token_type_ids": [dialect.answer_type] * len(start),
    }
    longer = {
        name: torch.cat([inputs[name], inputs[name].new_tensor([added.get(name, [0] * len(start))])], 1)
        for name in PER_TOKEN
        if name in inputs
    }
    takes_count = "logits_to_keep" in inspect.signature(model.forward).parameters
    return model(**{**inputs, **longer}, **({"logits_to_keep": len(start) + 1} if takes_count else {})).logits
