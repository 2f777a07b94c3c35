"""Building prototypes from image files, with the encoding shared between processes."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm.auto import tqdm

from ..encoders import Encoder
from ..images import ImageError, open_image
from ..prototypes import Prototypes
from ..prototypes.guidance import Encoded, Named, encode
from . import shards

_IMAGES_PER_TURN = 32


def build_from_files(
    encoder: Encoder,
    images: Path,
    names: Sequence[str],
    *,
    k: int,
    pca_dim: int,
    max_images: int,
    seed: int,
    precision: str,
    batch_size: int | None,
) -> tuple[Prototypes | None, list[str]]:
    """The prototypes (on the leader only), and the files that could not be read."""
    failed: list[str] = []

    def readable(turn: Sequence[str]) -> Iterator[Named]:
        for name in turn:
            try:
                yield name, open_image(images / name)
            except ImageError as error:
                failed.append(name)
                tqdm.write(f"Skipped {error}", file=sys.stderr)

    def in_order() -> Iterator[Encoded]:
        """The processes take turns, so the features and their order do not depend on how many there are."""
        with tqdm(total=len(names), desc="guidance", unit="image", disable=not shards.is_leader()) as bar:
            for start in range(0, len(names), _IMAGES_PER_TURN * shards.count()):
                turn = names[start + _IMAGES_PER_TURN * shards.rank() :][:_IMAGES_PER_TURN]
                mine = list(encode(encoder, readable(turn), precision, batch_size, bar.update))
                for encoded in shards.gather(mine):
                    yield from encoded
                bar.update(min(len(names), start + _IMAGES_PER_TURN * shards.count()) - bar.n)

    prototypes = None
    if shards.is_leader():
        prototypes = Prototypes.from_encoded(in_order(), encoder.identity(weights=True), k, pca_dim, max_images, seed)
    else:
        deque(in_order(), maxlen=0)
    return prototypes, sorted(name for share in shards.gather(failed) for name in share)
