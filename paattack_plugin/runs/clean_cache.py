"""A photo's clean file and tokens, made once for all the attacks and budgets of an evaluation."""

import io
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import Tensor

from ..files import sha256


@dataclass(frozen=True)
class Clean:
    image: Image.Image
    png: bytes
    tokens: Tensor | None = None


class CleanCache:
    """The files stay on disk, where an earlier attack wrote them. Tokens are kept up to `limit` bytes."""

    def __init__(self, limit: int = 2**29) -> None:
        self._room = limit
        self._entries: dict[tuple[str, str], tuple[Path, str, Tensor | None]] = {}

    def get(self, view: str, source_digest: str) -> Clean | None:
        """`view` stands for the encoder and its preprocessing."""
        if (view, source_digest) not in self._entries:
            return None
        path, digest, tokens = self._entries[view, source_digest]
        if not path.is_file() or sha256(png := path.read_bytes()) != digest:
            return None
        return Clean(Image.open(io.BytesIO(png)).convert("RGB"), png, tokens)

    def put(self, view: str, source_digest: str, clean: Clean, path: Path) -> None:
        if (view, source_digest) in self._entries:
            return
        tokens = None
        if clean.tokens is not None and clean.tokens.nbytes <= self._room:
            tokens = clean.tokens
            self._room -= tokens.nbytes
        self._entries[view, source_digest] = path, sha256(clean.png), tokens
