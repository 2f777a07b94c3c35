"""What the benchmarks share."""

import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from paattack_plugin import Encoder
from paattack_plugin.execution.precision import compute_dtype
from paattack_plugin.images import find_images, open_image, to_tensor

T = TypeVar("T")
VIT_S = "timm:vit_small_patch16_224.augreg_in21k_ft_in1k"


def hardware(device: torch.device) -> str:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{name}, torch {torch.__version__}, default precision {compute_dtype('auto', device)}"


def first_photos(folder: Path, count: int, encoder: Encoder) -> torch.Tensor:
    return torch.stack([to_tensor(encoder.frame(open_image(folder / name))) for name in find_images(folder)[:count]])


def timed(work: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def peak_heap_gb(pid: int, running: Callable[[], bool]) -> float:
    """Samples a Linux process's anonymous memory, which leaves out files that are only mapped."""
    peak = 0
    while running():
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                peak = max(peak, int(line.split()[1]))
        time.sleep(0.02)
    return peak * 1024 / 1e9
