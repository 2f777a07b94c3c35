"""Running a tower's blocks under torch.compile, with CUDA graphs on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .borrowing import replaced_forward
from .taps import first_tensor

_MOST_SHAPES = 64  # past this many compilations, torch.compile gives up


class CompiledBlocks:
    """Keeps the blocks' stand-in weights between calls, since a CUDA graph is recorded for their addresses."""

    def __init__(self) -> None:
        self._weights: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()
        self._in_gradient = False

    def __reduce__(self) -> tuple[type, tuple]:
        return CompiledBlocks, ()

    @contextmanager
    def running(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Only inside `stand_in_weights`, which puts the modules' own stores back."""
        self._in_gradient = False
        for module in (part for block in blocks for part in block.modules()):
            vars(module)["_buffers"] = dict(module._buffers.items())  # the compiler traces plain dictionaries only
            vars(module)["_parameters"] = {n: self._in_place(module, n, w) for n, w in module._parameters.items()}
        with ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES))
            for block in blocks:
                stack.enter_context(replaced_forward(block, partial(self._forward, block.forward, block is blocks[0])))
            yield

    def _in_place(self, module: nn.Module, name: str, weight: Any) -> Any:
        if type(weight) is not nn.Parameter:
            return weight
        kept = self._weights.setdefault(module, {}).get(name)
        if kept is None or (kept.shape, kept.dtype, kept.device) != (weight.shape, weight.dtype, weight.device):
            self._weights[module][name] = weight
            return weight
        return kept.copy_(weight)

    def _forward(self, forward: Callable, is_first: bool, *args: Any, **kwargs: Any) -> Any:
        hidden = first_tensor([*args, *kwargs.values()])
        if not hidden.requires_grad:  # the few passes that read targets or attention
            return forward(*args, **kwargs)
        # A new step frees the activations of the passes before it, and one gradient may take several passes.
        if is_first and hidden.is_cuda and not self._in_gradient:
            torch.compiler.cudagraph_mark_step_begin()
            self._in_gradient = True
            hidden.register_hook(self._end_gradient)
        with torch.compiler.set_stance("default"):
            return _compiled(hidden.is_cuda)(forward, *args, **kwargs)

    def _end_gradient(self, _: Tensor) -> None:
        self._in_gradient = False


@cache
def _compiled(cuda_graphs: bool) -> Callable:
    """One function for every block and call, so that each shape is compiled once."""
    return torch.compile(_call, mode="reduce-overhead" if cuda_graphs else None)


def _call(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
