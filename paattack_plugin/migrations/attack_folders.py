"""Attack folders of versions 1 and 2. They recorded less of their encoder, so continuing one needs that encoder."""

import torch

from ..encoders import Encoder
from ..images import open_image
from ..preprocessing.processors import TILING_SWITCHES
from ..runs import folder
from ..runs.dataset import AdversarialDataset
from ..runs.folder import Settings
from ..runs.shards import say
from .fingerprints import in_todays_form

_UNRECORDED = ("activation", "exact_weights", "code")
_TILED_SIZE = (900, 1400)  # any model that tiles does so at this size


def upgrade_attack_folder(dataset: AdversarialDataset, new: Settings, encoder: Encoder, **notes: object) -> None:
    """Rewrite an earlier version's settings as today's. Raises, and changes nothing, if they differ from `new`."""
    header = folder.read_header(dataset.root, "attack")
    if header is None or header["format_version"] == folder.FORMAT_VERSION:
        return
    settings = {**header["settings"], **{name: new[name] for name in _UNRECORDED if name in new}}
    if header["format_version"] == 1:
        settings = _from_version_1(dataset, settings, new, encoder)
    folder.check_same_settings(dataset.root, settings, new)
    if header["format_version"] == 1 and settings["keep_size"]:
        _forget_unpreprocessed(dataset, encoder)
    folder.write_header(dataset.root, "attack", new, **notes)


def _from_version_1(dataset: AdversarialDataset, old: Settings, new: Settings, encoder: Encoder) -> Settings:
    """Version 1 used the stock processor with tiling off, and recorded neither that nor what `auto` chose."""
    old = {**old, "weights": in_todays_form(old["weights"], encoder), "preprocessing": new["preprocessing"]}
    if old["weights"] != new["weights"] or old["keep_size"] != new["keep_size"]:
        return old
    if old["keep_size"] and encoder.layout(torch.empty(0, 3, *_TILED_SIZE)).count > 1:
        switch = next(name for name in TILING_SWITCHES if new["preprocessing"].get(name))
        raise ValueError(
            f"{dataset.root} was attacked with tiling off, and this model now tiles. "
            f"Continue it with --processor {switch}=false, or use another folder."
        )
    if old["steps"] and encoder.tower.inner_blocks:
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


def _forget_unpreprocessed(dataset: AdversarialDataset, encoder: Encoder) -> None:
    """Version 1 attacked a photo of the encoder's size as it was, which stock preprocessing may undo."""
    for name in dataset.rows():
        clean = open_image(dataset.clean(name))
        if clean.size[::-1] == encoder.tower.size and encoder.frame(clean).tobytes() != clean.tobytes():
            say(f"Redoing {name}: it was attacked without the model's preprocessing.")
            dataset.record_path(name).unlink()
