"""Resizing as products with the band of a filter's matrix: quick forwards, and as quick backwards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A piece of the band spans about this many pixels of the longer side. A GPU prefers one whole product.
_PIECE = {"cpu": 128}
_IDENTITY_ROWS = 512  # of the identity that are resized at a time


@dataclass(frozen=True)
class Band:
    """A (target, source) matrix, as the pieces along its diagonal that are not zero."""

    target: int
    pieces: tuple[tuple[slice, slice, Tensor], ...]  # rows, columns, values

    @classmethod
    def of(cls, matrix: Tensor) -> "Band":
        target, source = matrix.shape
        height = max(1, _PIECE.get(matrix.device.type, target + source) * target // max(target, source))
        pieces = []
        for start in range(0, target, height):
            rows = slice(start, min(target, start + height))
            used = matrix[rows].any(0).nonzero()[:, 0].tolist() or [0]
            columns = slice(used[0], used[-1] + 1)
            pieces.append((rows, columns, matrix[rows, columns].clone()))
        return cls(target, tuple(pieces))

    def multiply(self, images: Tensor, dim: int) -> Tensor:
        """Along the rows (-2) or columns (-1) of the images."""
        shape = list(images.shape)
        shape[dim] = self.target
        resized = images.new_empty(shape)
        for rows, columns, values in self.pieces:
            if dim == -2:
                resized[..., rows, :] = values @ images[..., columns, :]
            else:
                resized[..., rows] = images[..., columns] @ values.T
        return resized


Filter = tuple[Band, Band]  # a matrix, and its transpose for the backward pass


def resize_along(images: Tensor, filter: Filter, dim: int) -> Tensor:
    return _Resize.apply(images, filter, dim)


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, filter: Filter, dim: int) -> Tensor:
        context.transposed, context.dim = filter[::-1], dim
        with torch.autocast(images.device.type, enabled=False):
            return filter[0].multiply(images, dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return resize_along(gradient, context.transposed, context.dim), None, None


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def pillow_filter(
    source: int,
    target: int,
    kept: tuple[int, int],
    resample: Image.Resampling,
    device: torch.device,
    dtype: torch.dtype,
) -> Filter:
    """Pillow's own filter, found by resizing the identity. Only the `kept` range of the result is computed."""

    def resize(rows: Tensor) -> Tensor:
        return torch.tensor(np.asarray(Image.fromarray(rows.numpy()).resize((target, len(rows)), resample)))

    return _filter(_resized_identity(source, resize)[slice(*kept)].to(device, dtype))


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _torch_filter(source: int, target: int, mode: str) -> Filter:
    def resize(rows: Tensor) -> Tensor:
        return F.interpolate(rows[None, None], (len(rows), target), mode=mode, antialias=True)[0, 0]

    return _filter(_resized_identity(source, resize))


def _resized_identity(size: int, resize: Callable[[Tensor], Tensor]) -> Tensor:
    parts = torch.arange(size).split(_IDENTITY_ROWS)
    return torch.cat([resize((part[:, None] == torch.arange(size)).float()) for part in parts]).T


def _filter(matrix: Tensor) -> Filter:
    return Band.of(matrix), Band.of(matrix.T)


class QuickResizing(TorchFunctionMode):
    """Stands in for torch's antialiased resizing, whose backward pass is very slow on a CPU."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = func is F.interpolate and kwargs.get("antialias") and not kwargs.get("align_corners")
        if not (plain and kwargs.get("size") and args[0].is_cpu and args[0].dtype == torch.float32):
            return func(*args, **kwargs)
        images, size = args[0], kwargs["size"]
        for dim, target in zip((-2, -1), [size] * 2 if isinstance(size, int) else size, strict=True):
            if target != images.shape[dim]:
                images = resize_along(images, _torch_filter(images.shape[dim], int(target), kwargs["mode"]), dim)
        return images
