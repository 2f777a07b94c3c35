"""Working through large images a band of rows at a time, so that temporaries are small and stay in the cache."""

from collections.abc import Iterator

from torch import Tensor

_VALUES_PER_BAND = {"cpu": 2**18, "cuda": 2**25}


def bands(*tensors: Tensor, multiple: int = 1) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each (..., H, W) tensor, as views. A band's height is a multiple of `multiple`."""
    first = tensors[0]
    values = _VALUES_PER_BAND.get(first.device.type, _VALUES_PER_BAND["cuda"])
    rows = multiple * max(1, values * first.shape[-2] // (max(1, first.numel()) * multiple))
    return zip(*(tensor.split(rows, -2) for tensor in tensors), strict=True)
