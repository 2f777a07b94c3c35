"""The class token's attention in one block (Eq. 8), whichever kernel the model uses."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .taps import Forward, output_of


def class_attention(block: nn.Module, forward: Forward) -> Tensor:
    """(B, tokens): what the first token pays to every token, prefix included, averaged over heads."""
    recorder = _Recorder()
    with ExitStack() as stack:

        def start_recording(*_: object) -> None:
            stack.enter_context(recorder)

        stack.enter_context(block.register_forward_pre_hook(start_recording))
        output_of(block, forward)
    if len(recorder.rows) != 1:
        raise RuntimeError(
            f"Expected one attention map in {type(block).__name__} but saw {len(recorder.rows)}. Load the "
            'model with attn_implementation="sdpa" or "eager", or supply the attention with Encoder.custom.'
        )
    return recorder.rows[0]


class _Recorder(TorchFunctionMode):
    """Sees queries and keys after any qk-norm or rotary embedding, which module hooks cannot."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            output = func(*args, **{**kwargs, "need_weights": True, "average_attn_weights": True})
            self.rows.append(output[1][:, 0].float())
            return output
        output = func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            self.rows.append(_first_row(*args, **kwargs))
        elif func in (F.softmax, torch.softmax, Tensor.softmax) and _is_attention_map(output):
            self.rows.append(output[:, :, 0].float().mean(1))
        return output


def _is_attention_map(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.shape[-1] == tensor.shape[-2]


def _first_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *_: object,
    scale: float | None = None,
    **__: object,
) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    logits = (query[:, :, :1].float() * key.float()).sum(-1) * scale  # not a matmul: autocast would round it
    if attn_mask is not None:
        mask = attn_mask[..., 0, :]
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    return logits.softmax(-1).mean(1)
