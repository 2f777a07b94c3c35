"""Equivalents of the operations whose stock backward pass is slow on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Attention maps are formed this many values at a time, so that they stay in the cache.
_SCORES_PER_CHUNK = 2**19
# Past these many tokens the fused kernel, which keeps no maps, is as quick in fp32, and is needed in 16 bits.
_LONG_SEQUENCE, _LONGEST_SEQUENCE = 512, 2048


class CpuKernels(TorchFunctionMode):
    """Swaps operations, not modules, so a user's hooks and adapters run as they are."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (kernel := _KERNELS.get(func)) and (output := kernel(*args, **kwargs)) is not None:
            return output
        return func(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    plain = attn_mask is None and not (dropout_p or is_causal or enable_gqa)
    if not (plain and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]):
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    if key.shape[-2] > (_LONG_SEQUENCE if dtype == torch.float32 else _LONGEST_SEQUENCE):
        return None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if torch.compiler.is_compiling():
        return (query * scale @ key.mT).softmax(-1) @ value
    parts = (part.to(dtype).flatten(0, -3) for part in (query * scale, key, value))
    return _Attention.apply(*parts).unflatten(0, query.shape[:-2])


class _Attention(torch.autograd.Function):
    """Over (heads, tokens, width). No product has a transposed map on its left, which is five times as slow."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, maps = value.new_empty(*query.shape[:2], value.shape[2]), []
        for heads in _head_chunks(query, key):
            attention = (query[heads] @ key[heads].mT).softmax(-1)
            torch.bmm(attention, value[heads], out=output[heads])
            if any(context.needs_input_grad):
                maps.append(attention)
        context.save_for_backward(query, key, value, *maps)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        query, key, value, *maps = context.saved_tensors
        to_query, to_key, to_value = (part.new_empty(part.shape) for part in (query, key.mT, value.mT))
        for heads, attention in zip(_head_chunks(query, key), maps, strict=True):
            torch.bmm(gradient[heads].mT, attention, out=to_value[heads])
            to_scores = torch._softmax_backward_data(gradient[heads] @ value[heads].mT, attention, -1, query.dtype)
            torch.bmm(to_scores, key[heads], out=to_query[heads])
            torch.bmm(query[heads].mT, to_scores, out=to_key[heads])
        return to_query, to_key.mT, to_value.mT


def _head_chunks(query: Tensor, key: Tensor) -> list[slice]:
    size = max(torch.get_num_threads(), _SCORES_PER_CHUNK // (query.shape[1] * key.shape[1]))
    return [slice(start, start + size) for start in range(0, len(query), size)]


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Asking for the weights makes torch take its two-product path."""
    if kwargs.get("need_weights", True):
        return None
    kwargs.update(need_weights=True, average_attn_weights=False)
    return F.multi_head_attention_forward(*args, **kwargs)[0], None


def _patch_embedding(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """A convolution over patches that do not overlap is one matrix product."""
    height, width = weight.shape[-2:]
    tiles = stride == (height, width) and padding in ((0, 0), "valid") and dilation == (1, 1) and groups == 1
    if not tiles or input.ndim != 4 or input.shape[2] % height or input.shape[3] % width:
        return None
    patches = input.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5)
    return F.linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


# A kernel returns None for a call that it does not cover.
_KERNELS: dict[Callable, Callable] = {
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head_attention,
    F.conv2d: _patch_embedding,
}
