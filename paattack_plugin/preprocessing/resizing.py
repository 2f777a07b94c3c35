"""Resizing as products with the band of a filter's matrix: quick forwards, and as quick backwards."""

import math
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

# A piece of the band spans about this many pixels of the longer side. A GPU prefers few, large products.
_PIECE = {"cpu": 128, "cuda": 2048}
_WIDEST_FILTER = 5  # no filter reaches more pixels to each side, times the factor by which it shrinks
_FILTERS_KEPT = 512  # a batch needs two for each of its sizes, at every step


@dataclass(frozen=True)
class Band:
    """A (target, source) matrix, as the pieces along its diagonal that are not zero."""

    target: int
    pieces: tuple[tuple[slice, slice, Tensor], ...]  # rows, columns, values

    @classmethod
    def of(cls, entries: tuple[Tensor, Tensor, Tensor], target: int, source: int, like: Tensor) -> "Band":
        """From the row, column and value of each entry that is not zero."""
        height = max(1, _PIECE.get(like.device.type, _PIECE["cuda"]) * target // max(target, source))
        pieces = []
        for start in range(0, target, height):
            stop = min(target, start + height)
            rows, columns, values = (each[(entries[0] >= start) & (entries[0] < stop)] for each in entries)
            first, last = (int(columns.min()), int(columns.max())) if len(columns) else (0, 0)
            piece = torch.zeros(stop - start, last + 1 - first).index_put_((rows - start, columns - first), values)
            pieces.append((slice(start, stop), slice(first, last + 1), piece.to(like)))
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


@lru_cache(maxsize=_FILTERS_KEPT)
@torch.inference_mode(False)
def pillow_filter(
    source: int,
    target: int,
    kept: tuple[int, int],
    resample: Image.Resampling,
    device: torch.device,
    dtype: torch.dtype,
) -> Filter:
    """Pillow's own filter. Only the `kept` range of the result is computed."""

    def resize(rows: Tensor) -> Tensor:
        return torch.tensor(np.asarray(Image.fromarray(rows.numpy()).resize((target, len(rows)), resample)))

    return _measured(resize, source, target, kept, torch.empty(0, device=device, dtype=dtype))


@lru_cache(maxsize=_FILTERS_KEPT)
@torch.inference_mode(False)
def _torch_filter(source: int, target: int, mode: str, device: torch.device) -> Filter:
    def resize(rows: Tensor) -> Tensor:
        return F.interpolate(rows[None, None], (len(rows), target), mode=mode, antialias=True)[0, 0]

    return _measured(resize, source, target, (0, target), torch.empty(0, device=device))


def _measured(
    resize: Callable[[Tensor], Tensor], source: int, target: int, kept: tuple[int, int], like: Tensor
) -> Filter:
    """Found by resizing combs whose teeth lie further apart than the filter reaches, so each result is one weight."""
    period = 2 * math.ceil(_WIDEST_FILTER * max(1, source / target)) + 5
    offsets, results = torch.arange(period)[:, None], torch.arange(*kept)
    weights = resize((torch.arange(source) % period == offsets).float())[:, results]
    first = ((results.double() + 0.5) * source / target).long() - period // 2
    teeth = first + (offsets - first) % period
    rows, columns, values = (each.expand_as(weights)[weights != 0] for each in (results - kept[0], teeth, weights))
    return (
        Band.of((rows, columns, values), len(results), source, like),
        Band.of((columns, rows, values), source, len(results), like),
    )


class QuickResizing(TorchFunctionMode):
    """Stands in for torch's antialiased resizing, whose backward pass is slow on a CPU and unrepeatable on a GPU.

    With `lanczos`, that filter takes the place of the bicubic one, on which transformers falls back off the CPU.
    """

    def __init__(self, lanczos: bool = False) -> None:
        super().__init__()
        self._lanczos = lanczos
        self._levels: Tensor | None = None  # the last 8-bit image that was cast to floats, as torchvision does on a GPU

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = func is F.interpolate and kwargs.get("antialias") and not kwargs.get("align_corners")
        if not (plain and kwargs.get("size") and args[0].dtype == torch.float32):
            result = func(*args, **kwargs)
            if func is Tensor.to and args[0].dtype == torch.uint8:
                self._levels = result
            return result
        images, size, mode = args[0], kwargs["size"], kwargs["mode"]
        mode = "lanczos" if self._lanczos and mode == "bicubic" else mode
        for dim, target in zip((-1, -2), [size] * 2 if isinstance(size, int) else size[::-1], strict=True):
            if target != images.shape[dim]:
                images = resize_along(images, _torch_filter(images.shape[dim], int(target), mode, images.device), dim)
                if args[0] is self._levels:  # a CPU, where the victim's processor runs, rounds after each axis
                    images = images.add_(0.5).floor_().clamp_(0, 255)
        return images
