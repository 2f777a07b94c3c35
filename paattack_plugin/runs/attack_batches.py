"""Attacking a stream of 8-bit images in batches, and measuring each result. It knows no files."""

import copy
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..attacks import EncoderAttack
from ..attacks.randomness import private_generators
from ..encoders import Session
from ..execution.borrowing import module_modes
from ..execution.transfers import flattened, shaped_as
from ..images import nearest_levels, to_pillow, to_tensor, to_uint8
from ..preprocessing.views import Layout
from .clean_tokens import CleanTokens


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


def attack_images(attack: EncoderAttack, jobs: Iterable[Job], keep_size: bool, kept: CleanTokens) -> Iterator[Attacked]:
    """`jobs` are read as they are needed, and come sorted by size. Close the iterator to release the model."""
    if attack.targeted:
        raise ValueError("A targeted mode takes tensors, as atk(x, targets). For files, use m-attack with its target.")
    jobs = iter(jobs)
    if (first := next(jobs, None)) is None:
        return
    encoder, attack = attack.encoder.for_files(keep_size), copy.copy(attack)
    attack.set_model(encoder)
    attack.normalization_used = None  # files hold plain pixels, whatever tensors the caller's attack takes
    with attack.session(encoder) as session:
        attack_batch = partial(_attack_batch, attack, session, kept)
        for done in session.batch_size.run(attack_batch, itertools.chain([first], jobs), partial(_layout, session)):
            yield from done


def _layout(session: Session, job: Job) -> Layout:
    return session.feeder.layout((job.image.height, job.image.width))


def _attack_batch(attack: EncoderAttack, session: Session, kept: CleanTokens, jobs: list[Job]) -> list[Attacked]:
    by_size = itertools.groupby((job.image for job in jobs), lambda image: image.size)
    stacks = [torch.stack([to_tensor(image) for image in images]) for _, images in by_size]
    labels = [job.label for job in jobs] if attack.goal.needs_labels else None
    started = time.perf_counter()
    uploaded = [stack.to(session.device) for stack in stacks]
    recall = partial(kept.layers, session, [job.digest for job in jobs])
    with private_generators(attack.seed):
        results = attack.attack_batch(session, uploaded, labels, lambda: None, recall)
    pairs = list(zip(results, stacks, strict=True))
    adversarial, clean_values = (
        flattened(each).view(-1, 3) for each in ([result.images for result in results], uploaded)
    )
    attacked = [
        levels for stack in shaped_as(to_uint8(adversarial, clean_values, attack.eps).cpu(), stacks) for levels in stack
    ]
    seconds = (time.perf_counter() - started) / len(jobs)
    places = [(result, index, clean) for result, stack in pairs for index, clean in enumerate(stack)]
    done = []
    for job, levels, cosine, (result, index, clean) in zip(
        jobs, attacked, _cosines(session, kept, jobs, attacked), places, strict=True
    ):
        linf = int((levels.short() - nearest_levels(clean)).abs().max())
        row = {
            "linf": linf / 255,
            "linf_levels": linf,
            "prototype": None if result.prototype_indices is None else int(result.prototype_indices[index]),
            "cosine": cosine,
            "seconds": seconds,
            "gradients": sum(result.steps) * result.draws,
        }
        weights = None if result.stage_weights is None else result.stage_weights[index]
        trace = {
            "steps": result.steps,
            "objective": result.objective[index].tolist(),
            "weights": _weight_maps(session, _layout(session, job), weights),
        }
        done.append(Attacked(job, levels, row, trace))
    return done


def _cosines(session: Session, kept: CleanTokens, jobs: Sequence[Job], attacked: Sequence[Tensor]) -> list[float]:
    """Between each photo's tokens before and after. PNG is lossless, so these are the file's pixels."""
    with module_modes(session.model):
        before = kept.of_files(session, [job.digest for job in jobs], [job.image for job in jobs])
        pairs = zip(before, session.file_tokens(list(map(to_pillow, attacked))), strict=True)
    return torch.stack([F.cosine_similarity(a.float(), b.float(), dim=-1).mean() for a, b in pairs]).tolist()


def _weight_maps(session: Session, layout: Layout, weights: Tensor | None) -> list | None:
    """The whole-image view's part of (stages, N) token weights, as (stages, rows, columns)."""
    if weights is None or layout.grid is None:
        return None
    whole = weights.unflatten(-1, (layout.count, -1))[..., layout.whole, :]
    return session.tower.to_grid(whole, layout.grid).double().round(decimals=7).tolist()
