"""The settings of an attack folder, and whether a run may continue one."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ..attacks import EncoderAttack
from ..checks import check_count
from ..encoders import Encoder
from ..execution.precision import resolved_precision
from . import folder
from .dataset import OUTPUTS, AdversarialDataset
from .folder import Settings

# Those that decide a photo's clean file and clean tokens.
VIEW_SETTINGS = ("architecture", "feature_layer", "resolution", "mean", "std", "weights")
VIEW_SETTINGS += ("precision", "keep_size", "max_side", "preprocessing")


def for_files(attack: EncoderAttack, keep_size: bool) -> EncoderAttack:
    return attack


def run_settings(attack: EncoderAttack, keep_size: bool = True, max_side: int | None = None) -> Settings:
    encoder = for_files(attack, keep_size).encoder
    return {
        **attack.settings(),
        **asdict(encoder.identity(weights=True)),
        "precision": resolved_precision(attack.precision, encoder.device),
        "keep_size": keep_size,
        "max_side": max_side if max_side is None else check_count("max_side", max_side),
        "preprocessing": None,
    }


def check_folder(
    attack: EncoderAttack,
    out: Path,
    *,
    keep_size: bool = True,
    max_side: int | None = None,
    source_folder: Path | None = None,
) -> None:
    """Raise now what `attack_files` would raise about the folder. Nothing is written."""
    dataset, settings = AdversarialDataset(out), run_settings(attack, keep_size, max_side)
    upgrade = partial(_from_version_1, dataset, settings, for_files(attack, keep_size).encoder)
    folder.check_settings(out, "attack", settings, OUTPUTS, upgrade)
    if source_folder is not None:
        dataset.check_source(source_folder)


def claim_folder(dataset: AdversarialDataset, settings: Settings, encoder: Encoder, **notes: Any) -> None:
    folder.claim(
        dataset.root, "attack", settings, OUTPUTS, partial(_from_version_1, dataset, settings, encoder), **notes
    )


def _from_version_1(dataset: AdversarialDataset, new: Settings, encoder: Encoder, old: Settings) -> Settings:
    old = {**folder.with_todays_fingerprint(old, encoder), "preprocessing": new["preprocessing"]}
    if old["precision"] == "auto":  # only the rows say what ran
        ran = sorted({record["row"]["precision"] for record in dataset.records()})
        old["precision"] = new["precision"] if new["precision"] in ran or not ran else ran[0]
    return old
