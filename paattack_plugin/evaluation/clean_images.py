"""The images that a victim sees before any attack: the clean ones, and a plain grey one."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageChops, ImageStat

from ..encoders import Encoder
from ..files import write_bytes
from ..images import encode_png, nearest_levels, open_image, to_tensor
from ..runs import shards
from ..runs.dataset import AdversarialDataset
from .layout import BLIND, PENDING

_GREY = (128, 128, 128)
_SAME_LEVELS = 2


@contextmanager
def clean_files_for(
    out: Path, sources: Mapping[str, Path], known: Mapping[str, Path], prepare: Callable[[Image.Image], Image.Image]
) -> Iterator[dict[str, Path]]:
    """Those that no attack's folder holds yet are made for the block, with the name and bytes that they will have."""
    pending = AdversarialDataset(out / PENDING)
    try:
        for name in shards.my_share([name for name in sources if name not in known]):
            _write(pending.clean(name), prepare(open_image(sources[name])))
        shards.gather(None)
        yield {name: known.get(name) or pending.clean(name) for name in sources}
        shards.gather(None)
    finally:
        if shards.is_leader():
            shutil.rmtree(pending.root, ignore_errors=True)


def write_blind(out: Path, like: Path) -> None:
    """Once for a folder, so that every victim is asked about the same file."""
    if not (out / BLIND).exists():
        _write(out / BLIND, Image.new("RGB", open_image(like).size, _GREY))


def check_frame_keeps_boxes(encoder: Encoder) -> None:
    """Boxes are relative to the photo's edges, so they survive a stretch but no crop or padding."""
    ramp = Image.linear_gradient("L").rotate(90).resize((600, 300)).convert("RGB")
    framed = encoder.frame(ramp)
    if ImageStat.Stat(ImageChops.difference(framed, ramp.resize(framed.size))).mean[0] > _SAME_LEVELS:
        raise ValueError("--no-keep-size crops or pads this model's photos, which moves the boxes; keep their size.")


def _write(path: Path, image: Image.Image) -> None:
    write_bytes(path, encode_png(nearest_levels(to_tensor(image))))
