"""Attacking image files into an adversarial data set."""

import itertools
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ..attacks import EncoderAttack
from ..budget import whole_levels
from ..encoders import Encoder
from ..execution.borrowing import module_modes
from ..execution.precision import resolved_precision
from ..images import ImageError, encode_png, nearest_levels, open_image, read_image, to_tensor, to_uint8
from . import folder, shards
from .dataset import OUTPUTS, AdversarialDataset, source_digest

_LONGEST_NAME = 255  # bytes, on the usual file systems


@dataclass(frozen=True)
class _Source:
    name: str
    sha256: str
    pixels: Tensor


def file_budget(eps: float) -> float:
    """The budget to attack with, so that nothing is cut off when the image is saved."""
    return whole_levels(eps) / 255


def run_settings(attack: EncoderAttack, keep_size: bool = False) -> dict[str, Any]:
    return {**attack.settings(), **asdict(attack.encoder.identity(weights=True)), "keep_size": keep_size}


def attack_files(
    attack: EncoderAttack,
    images: Path,
    names: Sequence[str],
    out: Path,
    *,
    keep_size: bool = False,
    figures: bool = False,
    model_name: str | None = None,
) -> list[str]:
    """Attack what is not yet done of `names`, relative to `images`. Returns those that could not be read."""
    dataset = AdversarialDataset(out)
    shards.on_leader(lambda: folder.claim(out, "attack", run_settings(attack, keep_size), OUTPUTS, model=model_name))
    share = shards.my_share_of_unfinished(names, lambda name: dataset.is_done(name, images / name))
    failed: list[str] = []
    label = f"{attack.attack} {whole_levels(attack.eps)}/255"
    try:
        with tqdm(total=len(share), desc=label, unit="image", disable=not (share and shards.is_leader())) as bar:

            def pending() -> Iterator[_Source]:
                for name in share:
                    try:
                        yield _read(attack, dataset, images, name, keep_size)
                    except ImageError as error:
                        failed.append(name)
                        tqdm.write(f"Skipped {error}", file=sys.stderr)
                        bar.update()

            for _, same_size in itertools.groupby(pending(), lambda source: source.pixels.shape):
                for first in same_size:
                    size = attack.batch_size or attack.encoder.batch_size(first.pixels)
                    batch = [first, *itertools.islice(same_size, size - 1)]  # noqa: B031
                    _attack_batch(attack, dataset, batch)
                    bar.update(len(batch))
    except BaseException:
        if shards.is_leader():
            with suppress(OSError):  # a full disk must not hide the first error
                dataset.write_manifest(failed)
        raise
    all_failed = sorted(itertools.chain(*shards.gather(failed)))
    if figures:
        for name in shards.my_share(sorted({*names} - {*all_failed})):
            _draw(dataset, name, attack.encoder)
    shards.on_leader(lambda: dataset.write_manifest(all_failed))
    return all_failed


def _read(attack: EncoderAttack, dataset: AdversarialDataset, images: Path, name: str, keep_size: bool) -> _Source:
    path = images / name
    if len(os.fsencode(dataset.clean(name).name)) > _LONGEST_NAME:
        raise ImageError(f"{path}: the name leaves no room for .png; shorten it.")
    digest, image = source_digest(path), open_image(path)
    return _Source(name, digest, to_tensor(image if keep_size else attack.encoder.frame(image)))


def _attack_batch(attack: EncoderAttack, dataset: AdversarialDataset, batch: list[_Source]) -> None:
    clean = torch.stack([source.pixels for source in batch])
    started = time.perf_counter()
    result = attack.run(clean)
    levels = to_uint8(result.images.cpu(), clean, attack.eps)
    seconds = (time.perf_counter() - started) / len(batch)
    encoder = attack.encoder
    with module_modes(encoder.model), encoder.tuned(attack.precision) as tuned:
        before, after = (tuned.tokens(images).float() for images in (clean, levels / 255))
        cosines = F.cosine_similarity(before, after, dim=-1).mean(1).tolist()
    weights = result.stage_weights
    if weights is not None:
        weights = encoder.tower.to_grid(weights, encoder.grid(clean))
    for index, source in enumerate(batch):
        clean_levels = nearest_levels(source.pixels)
        linf = int((levels[index].short() - clean_levels).abs().max())
        row = {
            "linf": linf / 255,
            "linf_levels": linf,
            "prototype": None if result.prototype_indices is None else int(result.prototype_indices[index]),
            "cosine": cosines[index],
            "seconds": seconds,
            "precision": resolved_precision(attack.precision, encoder.device),  # a run may resume on other hardware
            "source_sha256": source.sha256,
        }
        trace = {
            "steps": result.steps,
            "objective": result.objective[index].tolist(),
            "weights": None if weights is None else weights[index].double().round(decimals=7).tolist(),
        }
        dataset.add(source.name, encode_png(clean_levels), encode_png(levels[index]), row, trace)


def _draw(dataset: AdversarialDataset, name: str, encoder: Encoder) -> None:
    """From the stored files, so that figures can be added to a finished run."""
    from .. import plots

    record = dataset.record(name)
    assert record is not None
    trace = record["trace"]
    clean, adversarial = read_image(dataset.clean(name)), read_image(dataset.adversarial(name))
    figures = {"images": plots.perturbation(clean, adversarial)}
    if trace["weights"]:
        seen = to_tensor(encoder.frame(open_image(dataset.clean(name))))  # the grid covers the crop only
        figures["weights"] = plots.token_weights(seen, torch.tensor(trace["weights"]))
    if trace["objective"]:
        figures["objective"] = plots.objective(trace["objective"], trace["steps"])
    for view, figure in figures.items():
        plots.save(figure, dataset.root / "figures" / f"{name}.{view}.png")
