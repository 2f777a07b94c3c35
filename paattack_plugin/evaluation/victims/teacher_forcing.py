"""How likely a transformers model finds a given answer."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_uppercase
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..tasks import Question
from .batching import PER_TOKEN, collate
from .dialects import BLIP_CAPTIONER, BLIP_VQA, dialect_of, is_encoder_decoder

Tokens = tuple[int, ...]


def spellings(question: Question, reference: str) -> tuple[str, ...]:
    """The ways of saying a reference that score alike. To make only "yes" unlikely leaves a chat model its "Yes"."""
    option = dict(zip(ascii_uppercase, question.options, strict=False)).get(reference)
    texts = [reference] if option is None else [reference, option]
    cased = (case(text[0]) + text[1:] for text in texts for case in (str, str.upper, str.lower))
    return tuple(dict.fromkeys(cased))


def cross_entropy(logits: Callable[[Tokens], Tensor], answers: Sequence[Tokens]) -> Tensor:
    """Per token, of an answer that counts in any of its spellings."""
    starts = dict.fromkeys(tokens[:-1] for tokens in answers)
    predicted = {start: logits(start).float().log_softmax(-1) for start in starts}
    likelihoods = [predicted[tokens[:-1]][range(len(tokens)), list(tokens)].sum() for tokens in answers]
    return -torch.stack(likelihoods).logsumexp(0) / len(answers[0])


def forced_logits(model: Any, rows: Sequence[dict[str, Any]], starts: Sequence[Tokens], pad: int) -> list[Tensor]:
    """For each prompt, from one pass: the logits that predict each token of its start, and the one after it."""
    dialect = dialect_of(model)
    if dialect is BLIP_VQA or is_encoder_decoder(model):
        return _decoder_logits(model, _batch(rows, pad), starts)
    extend = partial(_captioner_row, model) if dialect is BLIP_CAPTIONER else partial(_longer, dialect.answer_type)
    rows = [extend(row, start) for row, start in zip(rows, starts, strict=True)]
    ends = [row["input_ids"].shape[1] for row in rows]
    wanted = [range(end - len(start) - 1, end) for end, start in zip(ends, starts, strict=True)]
    inputs, kept = _batch(rows, pad), list(range(max(ends)))
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        kept = sorted(set().union(*wanted))
        inputs["logits_to_keep"] = len(kept) if len(rows) == 1 else inputs["input_ids"].new_tensor(kept)
    logits = model(**inputs).logits[:, -len(kept) :]
    return [row[kept.index(own[0]) :][: len(own)] for row, own in zip(logits, wanted, strict=True)]


def _batch(rows: Sequence[dict[str, Any]], pad: int) -> dict[str, Any]:
    """Padding on the right moves no token's position."""
    return dict(rows[0]) if len(rows) == 1 else collate(rows, pad, left=False)


def _decoder_logits(model: Any, inputs: dict[str, Any], starts: Sequence[Tokens]) -> list[Tensor]:
    is_blip, prompts = dialect_of(model) is BLIP_VQA, inputs["input_ids"]
    first = (model if is_blip else getattr(model, "language_model", model).generation_config).decoder_start_token_id
    answers = pad_sequence([prompts.new_tensor([first, *start]) for start in starts], batch_first=True)
    logits = _blip_logits(model, inputs, answers) if is_blip else model(**inputs, decoder_input_ids=answers).logits
    return [row[: len(start) + 1] for row, start in zip(logits, starts, strict=True)]


def _blip_logits(model: Any, inputs: dict[str, Any], answers: Tensor) -> list[Tensor]:
    """Its own forward pass returns no logits. Its decoder ignores a mask, so prompts of one length go together."""
    images, lengths = (
        model.vision_model(pixel_values=inputs["pixel_values"])[0],
        inputs["attention_mask"].sum(1).tolist(),
    )
    logits: dict[int, Tensor] = {}
    for length in set(lengths):
        rows = [row for row, own in enumerate(lengths) if own == length]
        asked = model.text_encoder(input_ids=inputs["input_ids"][rows, :length], encoder_hidden_states=images[rows])[0]
        output = model.text_decoder(input_ids=answers[rows], encoder_hidden_states=asked)
        logits.update(zip(rows, output.logits, strict=True))
    return [logits[row] for row in range(len(lengths))]


def _captioner_row(model: Any, row: dict[str, Any], start: Tokens) -> dict[str, Any]:
    prompt = row["input_ids"]
    text = prompt.new_tensor([[model.config.text_config.bos_token_id, *prompt[0, 1:-1].tolist(), *start]])
    return {"pixel_values": row["pixel_values"], "input_ids": text}


def _longer(answer_type: int, row: dict[str, Any], start: Tokens) -> dict[str, Any]:
    added = {"input_ids": start, "attention_mask": [1] * len(start), "token_type_ids": [answer_type] * len(start)}
    return row | {
        name: torch.cat([row[name], row[name].new_tensor([added.get(name, [0] * len(start))])], 1)
        for name in PER_TOKEN
        if name in row
    }
