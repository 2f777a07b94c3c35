"""The tuned forward pass: the user's own modules, in the precision and kernels that suit the device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..checks import check_choice
from .cpu_kernels import CpuKernels
from .taps import first_tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = ("auto", *DTYPES)
# Leaves fp16 four orders of magnitude to grow in, and more than four to shrink in.
_FP16_GRADIENT_PEAK = 4.0
_TOKENS_PER_BATCH = {"cpu": 1600, "cuda": 16384}
_PIXELS_PER_BATCH = 2**24  # full-size photos outweigh the encoder's activations


def resolved_precision(precision: str, device: torch.device) -> str:
    """`auto` takes a 16-bit type only where the hardware multiplies it natively."""
    check_choice("precision", precision, PRECISIONS)
    if precision != "auto":
        return precision
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    native = device.type == "cpu" and torch.backends.mkldnn.is_available() and _cpu_has_bf16()
    return "bf16" if native else "fp32"


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    return DTYPES[resolved_precision(precision, device)]


def _cpu_has_bf16() -> bool:
    # oneDNN's own answer is also yes where it only emulates bf16, so the CPU's flag is needed too.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def default_batch_size(tokens_per_image: int, pixels_per_image: int, device: torch.device) -> int:
    """Enough rows to keep the matrix products busy; on a CPU, few enough to stay in the cache."""
    tokens = _TOKENS_PER_BATCH.get(device.type, _TOKENS_PER_BATCH["cpu"])
    return max(1, min(tokens // tokens_per_image, _PIXELS_PER_BATCH // pixels_per_image))


@contextmanager
def tuned_pass(tower: Any, dtype: torch.dtype, batch_size: int) -> Iterator[None]:
    """One forward pass. All before the first block, and the residual stream, stays in fp32."""
    device = tower.device
    latest: list[Tensor] = []
    with ExitStack() as stack:

        def start_autocast(*_: object) -> None:
            stack.enter_context(torch.autocast(device.type, dtype))

        def remember(_block: object, _args: object, output: object) -> None:
            latest[:] = [first_tensor(output)]

        if device.type == "cpu":
            stack.enter_context(CpuKernels())
        if dtype != torch.float32:
            stack.enter_context(tower.blocks[0].register_forward_pre_hook(start_autocast))
        if dtype == torch.float16:
            for block in tower.blocks:
                stack.enter_context(block.register_forward_hook(remember))
        yield
    if latest and latest[0].requires_grad:
        latest[0].register_hook(lambda gradient: _lift_for_fp16(gradient, batch_size))


def _lift_for_fp16(gradient: Tensor, batch_size: int) -> Tensor:
    """Scale each image's gradient out of fp16's underflow. No step rule depends on that scale."""
    rows = gradient.reshape(batch_size, -1).float()
    peak = rows.abs().amax(1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return (rows / peak * _FP16_GRADIENT_PEAK).view(gradient.shape).to(gradient.dtype)
