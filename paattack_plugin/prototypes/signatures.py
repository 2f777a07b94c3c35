"""Recognising a picture again after it was resized or recompressed."""

import base64
from collections.abc import Iterable

import numpy as np
from PIL import Image

_SIDE = 16
_MIN_CORRELATION = 0.97  # unrelated photos reach about 0.8, and pages of text in one layout 0.93
_MAX_MEAN_DIFFERENCE = 8  # levels


def signature(image: Image.Image) -> str:
    """A small RGB thumbnail, as text."""
    return base64.b64encode(_thumbnail(image)).decode()


class KnownPictures:
    """A copy has the thumbnail's edges, which tells apart pictures of one layout, and also its colours."""

    def __init__(self, signatures: Iterable[str]) -> None:
        self._thumbnails = _as_array(b"".join(map(base64.b64decode, signatures)))
        self._edges = _unit_edges(self._thumbnails)

    def __contains__(self, image: Image.Image) -> bool:
        thumbnail = _as_array(_thumbnail(image))
        alike = self._thumbnails[self._edges @ _unit_edges(thumbnail)[0] >= _MIN_CORRELATION]
        return bool((np.abs(alike - thumbnail).mean((1, 2, 3)) <= _MAX_MEAN_DIFFERENCE).any())


def _thumbnail(image: Image.Image) -> bytes:
    return image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes()


def _as_array(thumbnails: bytes) -> np.ndarray:
    return np.frombuffer(thumbnails, np.uint8).reshape(-1, _SIDE, _SIDE, 3).astype(np.float32)


def _unit_edges(thumbnails: np.ndarray) -> np.ndarray:
    """Of the brightness, which JPEG keeps best. A plain picture has none, and matches nothing."""
    grey = thumbnails @ np.array([0.299, 0.587, 0.114], np.float32)
    edges = np.hstack([np.diff(grey, axis=axis).reshape(-1, _SIDE * (_SIDE - 1)) for axis in (1, 2)])
    return edges / np.linalg.norm(edges, axis=1, keepdims=True).clip(min=1e-6)
