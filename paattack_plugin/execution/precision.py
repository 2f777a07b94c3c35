"""The tuned forward pass: the user's own modules, in the precision and kernels that suit the device."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..checks import check_choice
from ..options import PRECISIONS
from .borrowing import Casts
from .cpu_kernels import CpuKernels
from .taps import first_tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Leaves fp16 four orders of magnitude to grow in, and more than four to shrink in.
_FP16_GRADIENT_PEAK = 4.0
_TOKENS_PER_BATCH = {"cpu": 1600, "mps": 4096, "cuda": 16384}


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


def tokens_per_batch(device: torch.device) -> int:
    """Enough rows to keep the matrix products busy; on a CPU, few enough to stay in the cache."""
    return _TOKENS_PER_BATCH.get(device.type, _TOKENS_PER_BATCH["cuda"])


def is_out_of_memory(error: Exception) -> bool:
    """MPS has no class of its own for it."""
    return isinstance(error, torch.OutOfMemoryError) or str(error).startswith("MPS backend out of memory")


def free_memory(device: torch.device) -> int | None:
    """The bytes that this process can still take; None for the CPU, and for a device that does not say."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return None
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def weight_casts(modules: Iterable[nn.Module], blocks: Sequence[nn.Module], dtype: torch.dtype) -> Casts:
    """`dtype` for the blocks' matrix products, and fp32 elsewhere."""
    in_blocks = {module for block in blocks for module in block.modules()}

    def projections_only(name: str) -> torch.dtype:
        return dtype if name.startswith("in_proj") else torch.float32

    return {
        module: (lambda _: dtype)
        if isinstance(module, nn.Linear) and module in in_blocks
        else projections_only
        if module in in_blocks
        else (lambda _: torch.float32)
        for module in modules
    }


@contextmanager
def tuned_pass(blocks: Sequence[nn.Module], pixels: Tensor, dtype: torch.dtype) -> Iterator[list[Tensor]]:
    """One forward pass over `pixels`. All before the first block, and the residual stream, stays in fp32.

    The list holds the tensor through which all of the gradient enters the blocks: by default the last output.
    """
    entry: list[Tensor] = []
    with ExitStack() as stack:

        def start_autocast(*_: object) -> None:
            stack.enter_context(torch.autocast(pixels.device.type, dtype))

        def remember(_block: object, _args: object, output: object) -> None:
            entry[:] = [first_tensor(output)]

        if pixels.is_cpu:
            stack.enter_context(CpuKernels())
        if dtype != torch.float32:
            stack.enter_context(blocks[0].register_forward_pre_hook(start_autocast))
        if dtype == torch.float16:
            for block in blocks:
                stack.enter_context(block.register_forward_hook(remember))
        yield entry
    if dtype == torch.float16 and entry and entry[0].requires_grad and pixels.requires_grad:
        _lift_for_fp16(entry[0], pixels)


def _lift_for_fp16(entry: Tensor, pixels: Tensor) -> None:
    """Scale each view's gradient out of fp16's underflow, and back again once it has passed the blocks."""
    scales = []

    def lift(gradient: Tensor) -> Tensor:
        rows = gradient.reshape(len(pixels), -1).float()
        scales.append(rows.abs().amax(1, keepdim=True).clamp_min(1e-30) / _FP16_GRADIENT_PEAK)
        return (rows / scales[-1]).view(gradient.shape).to(gradient.dtype)

    entry.register_hook(lift)
    pixels.register_hook(lambda gradient: (gradient.flatten(1) * scales[-1]).view(gradient.shape))
