"""The settings of an attack folder, and whether a run may continue one."""

import copy
import sys
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..attacks import EncoderAttack
from ..checks import check_count
from ..encoders import Encoder, EncoderIdentity
from ..execution.borrowing import module_modes
from ..execution.precision import resolved_precision
from ..files import printable
from ..images import open_header, open_image
from ..preprocessing.processors import TILING_SWITCHES
from . import folder
from .dataset import OUTPUTS, AdversarialDataset
from .folder import Settings

# Those that decide a photo's clean file and clean tokens.
VIEW_SETTINGS = (
    *(field.name for field in fields(EncoderIdentity)),
    "precision",
    "keep_size",
    "max_side",
    "preprocessing",
)
_TILED_SIZE = (900, 1400)  # any model that tiles does so at this size


def for_files(attack: EncoderAttack, keep_size: bool) -> EncoderAttack:
    """A copy, so that the caller's attack goes on taking tensors as it did."""
    attack = copy.copy(attack)
    attack.set_model(attack.encoder.for_files(keep_size))
    return attack


def run_settings(attack: EncoderAttack, keep_size: bool = True, max_side: int | None = None) -> Settings:
    encoder = for_files(attack, keep_size).encoder
    return {
        **attack.settings(),
        **asdict(encoder.identity(weights=True)),
        "precision": resolved_precision(attack.precision, encoder.device),
        "keep_size": keep_size,
        "max_side": max_side if max_side is None else check_count("max_side", max_side),
        "preprocessing": encoder.preprocessing(),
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
    upgrade = partial(_from_version_1, dataset, settings, encoder)
    header = folder.read_header(dataset.root, "attack")
    if header and header["format_version"] == 1 and settings["keep_size"]:
        folder.check_settings(dataset.root, "attack", settings, OUTPUTS, upgrade)
        _forget_unpreprocessed(dataset, encoder)
    folder.claim(dataset.root, "attack", settings, OUTPUTS, upgrade, **notes)


def _from_version_1(dataset: AdversarialDataset, new: Settings, encoder: Encoder, old: Settings) -> Settings:
    """Version 1 used the stock processor with tiling off, and recorded neither that nor what `auto` chose."""
    old = {**folder.with_todays_fingerprint(old, encoder), "preprocessing": new["preprocessing"]}
    if old["weights"] != new["weights"] or old["keep_size"] != new["keep_size"]:
        return old
    if old["keep_size"] and encoder.layout(torch.empty(0, 3, *_TILED_SIZE)).count > 1:
        switch = next(name for name in TILING_SWITCHES if new["preprocessing"].get(name))
        raise ValueError(
            f"{dataset.root} was attacked with tiling off, and this model now tiles. "
            f"Continue it with --processor {switch}=false, or use another folder."
        )
    if old["steps"] and _has_inner_features(encoder):
        raise ValueError(
            f"{dataset.root} was attacked without the inner features that this model's attack now covers, "
            "and the two must not be mixed. Use another folder."
        )
    if encoder.processor is not None:
        switches = {name: value for name, value in new["preprocessing"].items() if name in TILING_SWITCHES}
        old["preprocessing"] = {**Encoder(encoder.model).preprocessing(), **switches}
    if old.get("precision", "auto") == "auto":
        ran = sorted({record["row"]["precision"] for record in dataset.records()})
        old["precision"] = new["precision"] if new["precision"] in ran or not ran else ran[0]
    return old


def _has_inner_features(encoder: Encoder) -> bool:
    with encoder.tuned("fp32") as tuned, module_modes(encoder.model):
        return tuned.view_layers(torch.zeros(1, 3, *encoder.tower.size or (64, 64))).shape[1] > 1


def _forget_unpreprocessed(dataset: AdversarialDataset, encoder: Encoder) -> None:
    """Version 1 attacked a photo of the encoder's size as it was, which stock preprocessing may undo."""
    for name in dataset.rows():
        with open_header(dataset.clean(name)) as header:
            if header.size[::-1] != encoder.tower.size:
                continue
        clean = open_image(dataset.clean(name))
        if encoder.frame(clean).tobytes() != clean.tobytes():
            print(f"Redoing {printable(name)}: it was attacked without the model's preprocessing.", file=sys.stderr)
            dataset.forget(name)
