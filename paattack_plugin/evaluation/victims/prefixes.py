"""Reading an image once for all its prompts, by keeping the keys and values of the tokens up to its last."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...execution.precision import tokens_per_batch
from ...optional import require
from ...preprocessing.views import VALUES_PER_TOKEN
from .base import placement
from .batching import PER_TOKEN, collate, joined
from .dialects import dialect_of

Row = Mapping[str, Tensor]  # the processor's output for one prompt


class _Prefix(NamedTuple):
    states: list[Tensor]  # (1, heads, tokens, d): each layer's keys, then its values
    shift: Tensor | None  # (1, 1): Qwen gives an image fewer positions than tokens


def has_prefixes(model: Any) -> bool:
    """Whether nothing that follows an image changes how the model reads it, and its cache is a plain one."""
    adds_tokens = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    if adds_tokens or not dialect_of(model).reads_image_first:
        return False
    return model.generation_config.cache_implementation in (None, "dynamic", "hybrid")


class Prefixes:
    """Of a few images, on the device."""

    def __init__(self, model: Any, pad: int, on_device: Callable[[Row], dict[str, Any]]) -> None:
        self._model, self._pad, self._on_device = model, pad, on_device
        self._kept: dict[Hashable, _Prefix] = {}

    def continuing(self, images: Sequence[str], rows: Sequence[Row], max_new_tokens: int) -> dict[str, Any] | None:
        """Arguments with which `generate` reads only what follows each image; None if that could change an answer.

        Padding lies between the two parts, and positions pass over it. `images` holds each row's content hash.
        """
        ends = [self._end_of_image(row["input_ids"][0]) for row in rows]
        heads, tails = (
            [{name: row[name][:, part(end)] for name in PER_TOKEN if name in row} for row, end in zip(rows, ends)]  # noqa: B905
            for part in (slice, lambda end: slice(end, None))
        )
        lengths = [tail["input_ids"].shape[1] for tail in tails]
        window = getattr(self._model.config.get_text_config(), "sliding_window", None)  # which would count the padding
        if not (all(ends) and all(lengths)) or (window and max(ends) + max(lengths) + max_new_tokens >= window):
            return None
        keys = [(image, head["input_ids"].numpy().tobytes()) for image, head in zip(images, heads, strict=True)]
        self._read({key: {**row, **head} for key, row, head in zip(keys, rows, heads, strict=True)})
        head, tail = collate(heads, self._pad, left=False), collate(tails, self._pad)
        inputs = self._on_device({n: torch.cat([head[n], tail[n]], 1) for n in ("input_ids", "attention_mask")})
        prefixes = [self._kept[key] for key in keys]
        positions = (inputs["attention_mask"].cumsum(1) - 1).clamp_min(0)
        if shifts := [each.shift for each in prefixes if each.shift is not None]:
            positions = positions + torch.cat(shifts).to(positions)
        caching = {"cache": self._cache_of(prefixes), "use_cache": True, "cache_implementation": None}
        return {**inputs, "position_ids": positions, **caching}

    def _end_of_image(self, tokens: Tensor) -> int:
        places = (tokens == self._model.config.image_token_id).nonzero()
        return int(places[-1]) + 1 if len(places) else 0

    def _read(self, heads: Mapping[Any, Row]) -> None:
        """Those of one length go together, a few at a time."""
        alike = defaultdict(list)
        for key, head in heads.items():
            if key not in self._kept:
                alike[head["input_ids"].shape[1], head["pixel_values"].numel()].append(key)
        room = tokens_per_batch(placement(self._model)[0])
        for (length, values), keys in alike.items():
            waiting, count = iter(keys), max(1, room // max(length, values // VALUES_PER_TOKEN))
            while batch := list(itertools.islice(waiting, count)):
                self._kept.update(zip(batch, self._prefixes_of([heads[key] for key in batch]), strict=True))

    def _prefixes_of(self, heads: Sequence[Row]) -> list[_Prefix]:
        cache, inputs = self._empty_cache(), self._on_device(collate(heads, self._pad))
        del inputs["attention_mask"]  # there is no padding, and the model would wait to learn that
        self._model(**inputs, cache=cache, use_cache=True, logits_to_keep=1)
        shifts = getattr(_body(self._model), "rope_deltas", None)
        states = [state.split(1) for layer in cache.layers for state in (layer.keys, layer.values)]
        return [
            _Prefix(list(own), None if shifts is None else shifts[row : row + 1])
            for row, own in enumerate(zip(*states, strict=True))
        ]

    def _cache_of(self, prefixes: Sequence[_Prefix]) -> Any:
        cache = self._empty_cache()
        states = map(joined, zip(*(each.states for each in prefixes), strict=True))
        for layer, (keys, values) in enumerate(zip(states, states, strict=True)):
            cache.update(keys, values, layer)
        return cache

    def _empty_cache(self) -> Any:
        return require("transformers", "vlm").DynamicCache(config=self._model.config)


def unchecked_masks(model: Any) -> AbstractContextManager:
    """At each token transformers waits for the device to learn whether there is padding, unless the mask is made."""

    def make_mask(_: object, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        mask, states = kwargs.get("attention_mask"), kwargs.get("inputs_embeds")
        if isinstance(mask, Tensor) and mask.ndim == 2 and states is not None and states.shape[1] == 1:
            return args, {**kwargs, "attention_mask": mask[:, None, None].bool()}
        return args, kwargs

    if model.config.get_text_config()._attn_implementation != "sdpa":
        return nullcontext()
    return model.get_decoder().register_forward_pre_hook(make_mask, with_kwargs=True)


def _body(model: Any) -> Any:
    """Without its head, and without peft's wrapper."""
    return (model.get_base_model() if hasattr(model, "active_peft_config") else model).base_model
