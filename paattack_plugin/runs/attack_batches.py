"""Attacking a stream of 8-bit images in batches, and measuring each result. It knows no files."""

import copy
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..attacks import EncoderAttack
from ..execution.borrowing import module_modes
from ..images import nearest_levels, to_pillow, to_tensor, to_uint8


@dataclass(frozen=True)
class Job:
    name: str
    image: Image.Image  # clean
    digest: str  # the same for the same clean image
    label: Any = None


@dataclass(frozen=True)
class Attacked:
    job: Job
    levels: Tensor  # (3, H, W), 8-bit, on the CPU
    row: dict[str, Any]  # for the manifest
    trace: dict[str, Any]  # for the figures


class CleanTokens:
    """Kept, up to `limit` bytes, for all the attacks and budgets of a command: one encoder, and one protocol."""

    def __init__(self, limit: int = 2**29) -> None:
        self._room = limit
        self._tokens: dict[tuple[str, str], Tensor] = {}

    def get(self, precision: str, digest: str) -> Tensor | None:
        return self._tokens.get((precision, digest))

    def put(self, precision: str, digest: str, tokens: Tensor) -> None:
        if tokens.nbytes <= self._room:
            self._tokens[precision, digest] = tokens
            self._room -= tokens.nbytes


def attack_images(attack: EncoderAttack, jobs: Iterable[Job], keep_size: bool, kept: CleanTokens) -> Iterator[Attacked]:
    """`jobs` are read as they are needed, and come sorted by size. Close the iterator to release the model."""
    attack = copy.copy(attack)  # the caller's goes on taking tensors as it did
    attack.set_model(attack.encoder.for_files(keep_size))
    for (width, height), same_size in itertools.groupby(jobs, lambda job: job.image.size):
        size = attack.batch_size or attack.encoder.batch_size(torch.empty(0, 3, height, width))
        for first in same_size:
            yield from _attack_batch(attack, [first, *itertools.islice(same_size, size - 1)], kept)  # noqa: B031


def _attack_batch(attack: EncoderAttack, batch: list[Job], kept: CleanTokens) -> list[Attacked]:
    pixels = torch.stack([to_tensor(job.image) for job in batch])
    started = time.perf_counter()
    result = attack.run(pixels, [job.label for job in batch] if attack.goal.needs_labels else None)
    all_levels = to_uint8(result.images.cpu(), pixels, attack.eps)
    seconds = (time.perf_counter() - started) / len(batch)
    done = []
    with module_modes(attack.encoder.model), attack.encoder.tuned(attack.precision) as tuned:
        for index, (job, levels) in enumerate(zip(batch, all_levels, strict=True)):
            if (before := kept.get(attack.precision, job.digest)) is None:
                kept.put(attack.precision, job.digest, before := tuned.file_tokens(job.image).cpu())
            after = tuned.file_tokens(to_pillow(levels)).cpu()  # PNG is lossless: these are the file's pixels
            linf = int((levels.short() - nearest_levels(pixels[index])).abs().max())
            row = {
                "linf": linf / 255,
                "linf_levels": linf,
                "prototype": None if result.prototype_indices is None else int(result.prototype_indices[index]),
                "cosine": float(F.cosine_similarity(before.float(), after.float(), dim=-1).mean()),
                "seconds": seconds,
                "gradients": sum(result.steps),
            }
            maps = None if result.stage_weights is None else tuned.view_maps(job.image, result.stage_weights[index])
            trace = {
                "steps": result.steps,
                "objective": result.objective[index].tolist(),
                "weights": maps and maps[1].double().round(decimals=7).tolist(),
            }
            done.append(Attacked(job, levels, row, trace))
    return done
