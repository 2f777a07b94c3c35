"""Attacking image files into an adversarial data set."""

import itertools
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tqdm.auto import tqdm

from ..attacks import EncoderAttack
from ..checks import whole_levels
from ..execution.borrowing import module_modes
from ..files import name_hash, printable, sha256
from ..images import ImageError, encode_png, nearest_levels, open_image, to_pillow, to_tensor, to_uint8
from . import shards
from .attack_settings import VIEW_SETTINGS, claim_folder, for_files, run_settings
from .clean_cache import Clean, CleanCache
from .dataset import AdversarialDataset, source_digest
from .figures import draw
from .lock import locked
from .sources import clean_image, clean_sizes

_LONGEST_NAME = 255  # bytes, on the usual file systems


def file_budget(eps: float) -> float:
    """The budget to attack with, so that nothing is cut off when the image is saved."""
    return whole_levels(eps) / 255


def attack_files(
    attack: EncoderAttack,
    sources: Mapping[str, Path],
    out: Path,
    *,
    keep_size: bool = True,
    max_side: int | None = None,
    labels: Mapping[str, Any] | None = None,
    source_folder: Path | None = None,
    cache: CleanCache | None = None,
    figures: bool = False,
    model_name: str | None = None,
) -> list[str]:
    """Attack what is not yet done of `sources`. Returns the names of those that could not be read.

    Arguments:
        sources: each file by its name in `out`, a relative path.
        labels: by name, for an attack that needs them. An image whose label's `repr` has changed is redone.
        source_folder: where the sources lie, if in one folder. Another is then refused on resuming, and
            images that have left it leave the manifest.
        cache: one for all the attacks and budgets on these sources.
    """
    if attack.goal.needs_labels and (unlabelled := [name for name in sources if name not in (labels or {})]):
        raise ValueError(f"{attack.attack} needs a label for each image, and {unlabelled[0]} has none.")
    if outside := [name for name in sources if Path(name).anchor or ".." in Path(name).parts]:
        raise ValueError(f"The name {outside[0]!r} would be written outside {out}; names are relative paths.")
    with locked(out):
        sizes = shards.on_leader(lambda: clean_sizes(sources, keep_size, max_side))
        run = _Run(attack, sources, AdversarialDataset(out), keep_size, max_side, labels, cache)
        shards.on_leader(lambda: run.claim(source_folder, model_name))
        failed: list[str] = []

        def is_listed(name: str) -> bool:
            return name not in failed and (source_folder is None or (source_folder / name).is_file())

        try:
            run.attack_all(shards.my_share_of_unfinished(sorted(sources, key=sizes.__getitem__), run.is_done), failed)
        except BaseException:
            if shards.is_leader():
                with suppress(OSError):  # a full disk must not hide the first error
                    run.dataset.write_manifest(is_listed)
            raise
        failed = sorted(itertools.chain(*shards.gather(failed)))
        shards.on_leader(lambda: run.dataset.write_manifest(is_listed))
        if figures:
            for name in shards.my_share(sorted({*sources} - {*failed})):
                draw(run.dataset, name, run.attack.encoder)
            shards.gather(None)  # the lock lasts until every process is done
    return failed


@dataclass(frozen=True)
class _Photo:
    name: str
    clean: Clean
    row: dict[str, Any]


class _Run:
    def __init__(
        self,
        attack: EncoderAttack,
        sources: Mapping[str, Path],
        dataset: AdversarialDataset,
        keep_size: bool,
        max_side: int | None,
        labels: Mapping[str, Any] | None,
        cache: CleanCache | None,
    ) -> None:
        self.attack = for_files(attack, keep_size)
        self.encoder = self.attack.encoder
        self.sources = sources
        self.dataset = dataset
        self.labels = labels if attack.goal.needs_labels else None
        self.settings = run_settings(attack, keep_size, max_side)
        self.batch_sizes: dict[tuple[int, int], int] = {}
        self.cache = cache or CleanCache(limit=0)
        self.view = name_hash(*(self.settings[name] for name in VIEW_SETTINGS))

    def claim(self, source_folder: Path | None, model_name: str | None) -> None:
        if source_folder is not None:
            self.dataset.check_source(source_folder)
        source = source_folder and str(source_folder.resolve())
        claim_folder(self.dataset, self.settings, self.encoder, model=model_name, source=source)

    def is_done(self, name: str) -> bool:
        return self.dataset.is_done(name, self._inputs(name))

    def attack_all(self, names: Sequence[str], failed: list[str]) -> None:
        label = f"{self.attack.attack} {whole_levels(self.attack.eps)}/255"
        with tqdm(total=len(names), desc=label, unit="image", disable=not (names and shards.is_leader())) as bar:

            def readable() -> Iterator[_Photo]:
                for name in names:
                    try:
                        yield self._read(name)
                    except ImageError as error:
                        failed.append(name)
                        tqdm.write(f"Skipped {printable(error)}", file=sys.stderr)
                        bar.update()

            for _, same_size in itertools.groupby(readable(), lambda photo: photo.clean.image.size):
                for first in same_size:
                    size = self._batch_size(first.clean.image.size)
                    batch = [first, *itertools.islice(same_size, size - 1)]  # noqa: B031
                    self._attack_batch(batch)
                    bar.update(len(batch))

    def _batch_size(self, size: tuple[int, int]) -> int:
        if size not in self.batch_sizes:  # finding it preprocesses a blank photo
            blank = torch.empty(0, 3, size[1], size[0])
            self.batch_sizes[size] = self.attack.batch_size or self.encoder.batch_size(blank)
        return self.batch_sizes[size]

    def _inputs(self, name: str) -> dict[str, Any]:
        """The part of an image's row that, with the folder's settings, decides its result."""
        label = {} if self.labels is None else {"label_sha256": sha256(ascii(self.labels[name]).encode())}
        return {"precision": self.settings["precision"], "source_sha256": source_digest(self.sources[name]), **label}

    def _read(self, name: str) -> _Photo:
        path = self.sources[name]
        if len(os.fsencode(self.dataset.clean(name).name)) > _LONGEST_NAME:
            raise ImageError(f"{path}: the name leaves no room for .png; shorten it.")
        row = self._inputs(name)
        clean = self.cache.get(self.view, row["source_sha256"])
        if clean is None:
            image = clean_image(open_image(path), self.encoder, self.settings["keep_size"], self.settings["max_side"])
            clean = Clean(image, encode_png(nearest_levels(to_tensor(image))))
        return _Photo(name, clean, row)

    def _attack_batch(self, batch: list[_Photo]) -> None:
        attack = self.attack
        pixels = torch.stack([to_tensor(photo.clean.image) for photo in batch])
        labels = None if self.labels is None else [self.labels[photo.name] for photo in batch]
        started = time.perf_counter()
        result = attack.run(pixels, labels)
        all_levels = to_uint8(result.images.cpu(), pixels, attack.eps)
        seconds = (time.perf_counter() - started) / len(batch)
        with module_modes(self.encoder.model), self.encoder.tuned(attack.precision) as tuned:
            for index, (photo, levels) in enumerate(zip(batch, all_levels, strict=True)):
                clean = photo.clean
                if clean.tokens is None:
                    clean = replace(clean, tokens=tuned.file_tokens(clean.image).cpu())
                assert clean.tokens is not None
                after = tuned.file_tokens(to_pillow(levels)).cpu()  # PNG is lossless: these are the file's pixels
                linf = int((levels.short() - nearest_levels(pixels[index])).abs().max())
                row = {
                    "linf": linf / 255,
                    "linf_levels": linf,
                    "prototype": None if result.prototype_indices is None else int(result.prototype_indices[index]),
                    "cosine": float(F.cosine_similarity(clean.tokens.float(), after.float(), dim=-1).mean()),
                    "seconds": seconds,
                    **photo.row,
                }
                maps = (
                    None if result.stage_weights is None else tuned.view_maps(clean.image, result.stage_weights[index])
                )
                trace = {
                    "steps": result.steps,
                    "objective": result.objective[index].tolist(),
                    "weights": maps and maps[1].double().round(decimals=7).tolist(),
                }
                self.dataset.add(photo.name, clean.png, encode_png(levels), row, trace)
                self.cache.put(self.view, photo.row["source_sha256"], clean, self.dataset.clean(photo.name))
