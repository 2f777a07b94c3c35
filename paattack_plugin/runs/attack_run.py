"""Attacking image files into an attack folder, which has one set of settings."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ..attacks import EncoderAttack
from ..checks import check_count, whole_levels
from ..encoders import Encoder
from ..encoders.identity import fingerprint
from ..execution.precision import resolved_precision
from ..migrations.attack_folders import upgrade_attack_folder
from . import folder, shards
from .attack_batches import CleanTokens, attack_images
from .dataset import OUTPUTS, AdversarialDataset
from .figures import draw_all
from .filling import Order, fill
from .lock import locked
from .own_code import attack_digest
from .sources import clean_image, clean_sizes


def folder_settings(attack: Any, encoder: Encoder, of_encoder: folder.Settings) -> folder.Settings:
    """All that decides an attack's files."""
    defence = encoder.defence and encoder.defence.settings()  # which the manifest's cosine goes through, even for noise
    precision = resolved_precision(attack.precision, encoder.device)
    return {
        "defence": defence,
        **attack.settings(),
        **of_encoder,
        "precision": precision,
        "code": attack_digest(attack),
    }


def encoder_settings(encoder: Encoder, keep_size: bool, max_side: int | None) -> folder.Settings:
    """`encoder` comes from `for_files`."""
    return {
        **asdict(encoder.identity(weights=True)),
        # The identity's fingerprint forgives small changes, such as another dtype's rounding.
        "exact_weights": fingerprint(encoder.tower.feature_weights())[:32],
        "keep_size": keep_size,
        "max_side": max_side if max_side is None else check_count("max_side", max_side),
        "preprocessing": encoder.preprocessing(),
    }


def attack_files(
    attack: EncoderAttack,
    sources: Mapping[str, Path],
    out: Path,
    *,
    keep_size: bool = True,
    max_side: int | None = None,
    source_folder: Path | None = None,
    figures: bool = False,
    model_name: str | None = None,
) -> list[str]:
    """Attack what is not yet done of `sources`. Returns the names of those that could not be read.

    Arguments:
        sources: each file by its name in `out`, a relative path.
        source_folder: where the sources lie, if in one folder. Another is then refused on resuming, and
            images that have left it leave the manifest.
    """
    if attack.goal.needs_labels:
        raise ValueError(f"{attack.attack} needs {attack.goal.value}; run it with evaluate().")
    if outside := [name for name in sources if Path(name).anchor or ".." in Path(name).parts]:
        raise ValueError(f"The name {outside[0]!r} would be written outside {out}; names are relative paths.")
    with locked(out):
        sizes = shards.on_leader(lambda: clean_sizes(sources, keep_size, max_side))
        encoder, dataset = attack.encoder.for_files(keep_size), AdversarialDataset(out)
        settings = folder_settings(attack, encoder, encoder_settings(encoder, keep_size, max_side))
        shards.on_leader(lambda: _claim(dataset, settings, encoder, source_folder, model_name))
        mine = {name: dataset.digests.of(sources[name]) for name in shards.my_share(list(sources))}
        digests = {name: digest for share in shards.gather(mine) for name, digest in share.items()}
        inputs = {name: {"precision": settings["precision"], "source_sha256": digests[name]} for name in sources}
        prepare = partial(clean_image, encoder=encoder, keep_size=keep_size, max_side=max_side)
        failed = fill(
            dataset,
            [Order(name, path, sizes[name], inputs[name], prepare=prepare) for name, path in sources.items()],
            lambda jobs: attack_images(attack, jobs, keep_size, CleanTokens(limit=0)),
            f"{attack.attack} {whole_levels(attack.eps)}/255",
            lambda name: source_folder is None or (source_folder / name).is_file(),
        )
        if figures:
            draw_all(dataset, sorted({*sources} - {*failed}), encoder)
    return failed


def _claim(
    dataset: AdversarialDataset, settings: folder.Settings, encoder: Encoder, source: Path | None, model: str | None
) -> None:
    folder.check_is_ours(dataset.root, "attack", OUTPUTS)
    if source is not None:
        dataset.check_source(source)
    upgrade_attack_folder(dataset, settings, encoder)
    folder.check_same_settings(dataset.root, dataset.settings() or settings, settings)
    folder.remove_leftovers(dataset.root, OUTPUTS)
    folder.write_header(dataset.root, "attack", settings, model=model, source=source and str(source.resolve()))
