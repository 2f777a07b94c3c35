from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn


@contextmanager
def compiled_blocks(blocks: Sequence[nn.Module]) -> Iterator[None]:
    if blocks:
        raise NotImplementedError
    yield
