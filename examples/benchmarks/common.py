"""What the benchmarks share."""

import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from paattack_plugin import Prototypes, load_model
from paattack_plugin.execution.precision import resolved_precision
from paattack_plugin.images import find_images

T = TypeVar("T")
VIT_S = "timm:vit_small_patch16_224.augreg_in21k_ft_in1k"
BLIP = "hf:Salesforce/blip-vqa-base"
SMOLVLM = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
SIGLIP = "hf:google/siglip-base-patch16-224"
GUIDANCE, PROTOTYPES = 200, "vit-s.safetensors"


@dataclass(frozen=True)
class Bench:
    photos: Path
    guidance: Path
    pope: Path
    scratch: Path
    device: torch.device

    def paths(self, count: int) -> list[Path]:
        """The last photos, as settings were tuned on the first."""
        return [self.photos / name for name in find_images(self.photos)[-count:]]

    @property
    def prototypes(self) -> Path:
        """For ViT-S. They are built here if their own section has not run."""
        if not (path := self.scratch / PROTOTYPES).exists():
            Prototypes.build(load_model(VIT_S, self.device), self.guidance, max_images=GUIDANCE).save(path)
        return path


def report(work: str, seconds: float, plain: float | None = None, note: str = "") -> None:
    compared = f"{plain:.3g} | {plain / seconds:.1f}x" if plain else " | "
    print(f"| {work} | {seconds:.3g} | {compared} | {note} |", flush=True)


def hardware(device: torch.device) -> str:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{name}, torch {torch.__version__}, default precision {resolved_precision('auto', device)}"


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], T]) -> tuple[T, float]:
    started = clock()
    result = work()
    return result, clock() - started
