"""Running a tower's blocks under torch.compile, with CUDA graphs on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .borrowing import replaced_forward
from .taps import first_tensor

_MOST_SHAPES = 64  # past this many compilations, torch.compile gives up


class CompiledBlocks:
    """Keeps the blocks' stand-in weights between calls, since a CUDA graph is recorded for their addresses."""

    def __init__(self) -> None:
        self._weights: dict[tuple[int, str], Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return CompiledBlocks, ()

    @contextmanager
    def running(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Only inside `stand_in_weights`, which puts the modules' own stores back."""
        for index, module in enumerate(part for block in blocks for part in block.modules()):
            vars(module)["_buffers"] = dict(module._buffers.items())  # the compiler traces plain dictionaries only
            vars(module)["_parameters"] = {n: self._in_place((index, n), w) for n, w in module._parameters.items()}
        with ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES))
            for block in blocks:
                stack.enter_context(replaced_forward(block, partial(_forward, block.forward, block is blocks[0])))
            yield

    def _in_place(self, key: tuple[int, str], weight: Any) -> Any:
        if type(weight) is not nn.Parameter:
            return weight
        kept = self._weights.get(key)
        if kept is None or (kept.shape, kept.dtype, kept.device) != (weight.shape, weight.dtype, weight.device):
            self._weights[key] = weight
            return weight
        return kept.copy_(weight)


def _forward(forward: Callable, is_first: bool, *args: Any, **kwargs: Any) -> Any:
    hidden = first_tensor([*args, *kwargs.values()])
    if not hidden.requires_grad:  # the few passes that read targets or attention
        return forward(*args, **kwargs)
    if is_first and hidden.is_cuda:
        torch.compiler.cudagraph_mark_step_begin()
    with torch.compiler.set_stance("default"):
        return _compiled(hidden.is_cuda)(forward, *args, **kwargs)


@cache
def _compiled(cuda_graphs: bool) -> Callable:
    """One function for every block and call, so that each shape is compiled once."""
    return torch.compile(_call, mode="reduce-overhead" if cuda_graphs else None)


def _call(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
