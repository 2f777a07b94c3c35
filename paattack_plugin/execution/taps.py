"""Reading a tensor out of a forward pass with a hook. The pass ends there, and the hook with it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Forward = Callable[[], object]


class _Reached(Exception):
    """Cuts the pass short, so that later blocks, heads and language models never run."""


class Uncut(partial):
    """A pass that has to run to its end, as where FSDP2's hooks prepare the backward pass."""


def first_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]


def output_of(module: nn.Module, forward: Forward) -> Tensor:
    def register(take: Callable[[Any], None]) -> RemovableHandle:
        return module.register_forward_hook(lambda _module, _args, output: take(output))

    return _tap(module, register, forward)


def outputs_of(modules: Sequence[nn.Module], forward: Forward) -> list[Tensor]:
    """Of modules that run in this order."""
    earlier: list[Tensor] = []
    with ExitStack() as stack:
        for module in modules[:-1]:
            stack.enter_context(module.register_forward_hook(lambda _m, _a, out: earlier.append(first_tensor(out))))
        last = output_of(modules[-1], forward)
    return [*earlier, last]


def runs_twice(module: nn.Module, forward: Forward) -> bool:
    calls: list[None] = []

    def count(*_: object) -> None:
        calls.append(None)
        if len(calls) > 1:
            raise _Reached

    with module.register_forward_pre_hook(count), suppress(_Reached):
        forward()
    return len(calls) > 1


def input_of(module: nn.Module, forward: Forward) -> Tensor:
    def register(take: Callable[[Any], None]) -> RemovableHandle:
        return module.register_forward_pre_hook(
            lambda _module, args, kwargs: take([*args, *kwargs.values()]), with_kwargs=True
        )

    return _tap(module, register, forward)


def _tap(module: nn.Module, register: Callable[[Callable[[Any], None]], RemovableHandle], forward: Forward) -> Tensor:
    taken: list[Tensor] = []

    def take(value: Any) -> None:
        taken.append(first_tensor(value))
        if not isinstance(forward, Uncut):
            raise _Reached

    with register(take), suppress(_Reached):
        forward()
    if not taken:
        raise RuntimeError(
            f"The forward pass never ran the encoder's {type(module).__name__}. Pass the ViT itself, "
            "or set feature_layer to a block that does run."
        )
    return taken[0]
