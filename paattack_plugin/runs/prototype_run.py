"""Building a prototype file from image files, with the encoding shared between processes."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm.auto import tqdm

from ..encoders import Encoder, Session
from ..execution.precision import resolved_precision
from ..files import printable
from ..images import ImageError, content_hash, open_image
from ..prototypes import Prototypes, storage
from ..prototypes.guidance import Encoded, encode
from . import shards

_IMAGES_PER_TURN = 32


@dataclass(frozen=True)
class Recipe:
    """With the encoder and the images, all that decides the prototypes."""

    k: int
    pca_dim: int
    max_images: int
    seed: int
    precision: str
    processor: dict[str, Any]  # the settings that differ from the stock processor's


def existing_prototypes(out: Path) -> Prototypes | None:
    """What `out` holds; None if there is nothing to lose. Someone else's file is refused."""
    if not out.exists():
        return None
    try:
        return Prototypes.load(out)
    except (storage.DamagedFile, FileNotFoundError):
        if out.is_file() and storage.is_ours(out):
            return None
        raise FileExistsError(f"{out} exists and is not a prototype file; give --out a new file name.") from None


def check_recipe(out: Path, existing: Prototypes, recipe: Recipe) -> None:
    """The refusal that needs no model."""
    stored = {"processor": {}, "precision": recipe.precision, **existing.settings}
    wanted = {name: value for name, value in asdict(recipe).items() if (name, value) != ("precision", "auto")}
    if differing := [
        f"{name} was {stored.get(name)}, now {now}" for name, now in wanted.items() if stored.get(name) != now
    ]:
        raise _would_replace(out, "; ".join(differing))


def check_same(out: Path, existing: Prototypes, encoder: Encoder, images: Path, names: Sequence[str]) -> list[str]:
    """Refuse unless `existing` came from this encoder and these images. Returns those that cannot be read."""
    if differing := existing.differences(encoder, weights=True):
        raise _would_replace(out, f"the encoder differs in {'; '.join(differing)}")
    failed: list[str] = []
    found = [(name, content_hash(image)) for name, image in _readable(images, names, failed)]
    if found != [(image.name, image.content_hash) for image in existing.guidance]:
        raise _would_replace(out, "the guidance images differ")
    return failed


def _would_replace(out: Path, difference: str) -> FileExistsError:
    return FileExistsError(f"{out} holds other prototypes ({difference}). Add --overwrite, or choose another --out.")


def build_from_files(
    encoder: Encoder, images: Path, names: Sequence[str], recipe: Recipe, batch_size: int | None = None
) -> tuple[Prototypes | None, list[str]]:
    """The prototypes (on the leader only), and the files that could not be read."""
    failed: list[str] = []

    def in_order(session: Session) -> Iterator[Encoded]:
        """The processes take turns, so the features and their order do not depend on how many there are."""
        with tqdm(total=len(names), desc="guidance", unit="image", disable=not shards.is_leader()) as bar:
            turn_size = max(_IMAGES_PER_TURN, batch_size or 0)
            for start in range(0, len(names), turn_size * shards.count()):
                turn = names[start + turn_size * shards.rank() :][:turn_size]
                mine = list(encode(session, _readable(images, turn, failed), bar.update))
                for encoded in shards.gather_on_leader(mine):
                    yield from encoded
                bar.update(min(len(names), start + turn_size * shards.count()) - bar.n)

    prototypes = None
    identity = encoder.identity(weights=True) if shards.is_leader() else None
    with encoder.session(recipe.precision, batch_size=batch_size) as session:
        if identity is None:
            deque(in_order(session), maxlen=0)
        else:
            counts = recipe.k, recipe.pca_dim, recipe.max_images, recipe.seed
            built = Prototypes.from_encoded(in_order(session), identity, *counts, encoder.device)
            ran = replace(recipe, precision=resolved_precision(recipe.precision, encoder.device))
            prototypes = replace(built, settings={**built.settings, **asdict(ran)})
    return prototypes, sorted(name for share in shards.gather(failed) for name in share)


def _readable(images: Path, names: Sequence[str], failed: list[str]) -> Iterator[tuple[str, Image.Image]]:
    for name in names:
        try:
            yield name, open_image(images / name)
        except ImageError as error:
            failed.append(name)
            tqdm.write(f"Skipped {printable(error)}", file=sys.stderr)
