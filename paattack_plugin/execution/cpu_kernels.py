"""Equivalents of the operations that are slow on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Attention maps are formed this many values at a time, so that they stay in the cache.
_SCORES_PER_CHUNK = 2**21
# Past this the fused kernel is as fast in fp32, and stores no maps.
_LONG_SEQUENCE = 512
# Past this the maps would fill the memory.
_LONGEST_SEQUENCE = 2048
# Under this many weights, oneDNN's set-up costs more than it saves.
_LARGE_LAYER = 2**17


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
    if not (plain and query.requires_grad and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]):
        return None
    if key.shape[-2] > (_LONG_SEQUENCE if query.dtype == torch.float32 else _LONGEST_SEQUENCE):
        return None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    heads = max(1, _SCORES_PER_CHUNK // (query.shape[-2] * key.shape[-2]))
    chunks = (part.flatten(0, -3).split(heads) for part in (query * scale, key, value))
    outputs = [(q @ k.mT).softmax(-1) @ v for q, k, v in zip(*chunks, strict=True)]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).unflatten(0, query.shape[:-2])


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


def _onednn_is_quicker() -> bool:
    """Without AVX-512 it only adds two copies."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """oneDNN's fp32 product is twice as quick as MKL's on AMD's CPUs with AVX-512."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not _onednn_is_quicker():
        return None
    plain = all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in tensors)
    if not plain or weight.numel() < _LARGE_LAYER or input.ndim < 2 or input.numel() == 0:
        return None
    return F.linear(input.to_mkldnn(), weight, bias).to_dense()


# A kernel returns None for a call that it does not cover.
_KERNELS: dict[Callable, Callable] = {
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head_attention,
    F.conv2d: _patch_embedding,
    F.linear: _linear,
}
