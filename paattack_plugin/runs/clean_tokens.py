"""What the encoder makes of the clean photos, computed once for all the attacks and budgets of a command."""

from collections.abc import Callable, Hashable, Sequence

from PIL import Image
from torch import Tensor

from ..encoders import Session
from ..execution.transfers import flattened, on_host


class CleanTokens:
    """They wait on the CPU, up to `limit` bytes. A photo is known by a digest, so one object serves one protocol."""

    def __init__(self, limit: int = 2**32) -> None:
        self._room = limit
        self._kept: dict[Hashable, Tensor] = {}

    def of_files(self, session: Session, digests: Sequence[str], images: Sequence[Image.Image]) -> list[Tensor]:
        """Each one's `file_tokens`, for the manifest."""
        keys = _keys("file", session, digests)
        missing = {key: image for key, image in zip(keys, images, strict=True) if key not in self._kept}
        found = dict(zip(missing, session.file_tokens(list(missing.values())), strict=True))
        self._keep(found)
        return [found[key] if key in found else self._kept[key].to(session.device) for key in keys]

    def layers(self, session: Session, digests: Sequence[str], read: Callable[[], Tensor]) -> Tensor:
        """The batch's `view_layers`, from which objectives make their targets. Resizing floats sets them apart."""
        if session.is_random or any(module.training for module in session.model.modules()):
            return read()
        keys = _keys("layers", session, digests)
        if all(key in self._kept for key in keys):
            session.is_random = False  # as the pass that made them showed
            rows = [self._kept[key] for key in keys]
            return flattened(rows).to(session.device, copy=True).view(-1, *rows[0].shape[1:])
        layers = read().contiguous()  # as the kept ones are, or sums over them could round otherwise
        if not session.is_random:
            self._keep(dict(zip(keys, layers.chunk(len(keys)), strict=True)))
        return layers

    def _keep(self, found: dict[Hashable, Tensor]) -> None:
        new = {key: tokens for key, tokens in found.items() if key not in self._kept}
        if (size := sum(tokens.nbytes for tokens in new.values())) <= self._room:
            self._room -= size
            self._kept.update(zip(new, (tokens.clone() for tokens in on_host([*new.values()])), strict=True))


def _keys(reading: str, session: Session, digests: Sequence[str]) -> list[Hashable]:
    """An attack's maker may have put an Encoder of its own in the command's place."""
    encoder = session.encoder
    path = encoder.model, encoder.tower, encoder.feature_layer, encoder.normalization, encoder.defence
    return [(reading, *path, session.dtype, session.feeder.rounded, digest) for digest in digests]
