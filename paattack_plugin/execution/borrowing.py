"""Temporary changes to a user's model. Each is undone on the way out, also after Ctrl-C."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@contextmanager
def module_modes(model: nn.Module, training: Callable[[nn.Module], bool] = lambda _: False) -> Iterator[None]:
    """Set each module's flag directly: `train()` is recursive, and some adapters merge weights in it."""
    with ExitStack() as stack:
        for module in model.modules():
            _replace(stack, vars(module), "training", training(module))
        yield


@contextmanager
def frozen_weights(tower: Any, dtype: torch.dtype) -> Iterator[None]:
    """Stand detached weights in for the tower's: `dtype` for the blocks' matrix products, fp32 elsewhere.

    They are cast once a call instead of once a step, and autograd keeps nothing for their gradients.
    """
    in_blocks = {module for block in tower.blocks for module in block.modules()}
    with ExitStack() as stack:
        for module in tower.module.modules():
            for store in (module._parameters, module._buffers):
                for name, tensor in list(store.items()):
                    if type(tensor) in (nn.Parameter, Tensor):  # not None, nor a quantised subclass
                        multiplies = isinstance(module, nn.Linear) or name.startswith("in_proj")
                        target = dtype if multiplies and module in in_blocks else torch.float32
                        _replace(stack, store, name, _detached(tensor, target))
        yield


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        _replace(stack, vars(module), "forward", forward)
        yield


@contextmanager
def plain_execution(tower: Any, wrapper: nn.Module | None) -> Iterator[None]:
    """Run in this thread, uncompiled and once, which is the only way that hooks see the true pass."""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in tower.module.modules():
            for flag in ("grad_checkpointing", "gradient_checkpointing"):
                if vars(module).get(flag):
                    _replace(stack, vars(module), flag, False)
        for module in wrapper.modules() if wrapper is not None else ():
            if isinstance(module, PARALLEL_WRAPPERS):
                stack.enter_context(replaced_forward(module, module.module))
        stack.enter_context(tower.stem.register_forward_pre_hook(_match_weights, with_kwargs=True))
        yield


def _match_weights(stem: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    dtype = next(stem.parameters(), torch.empty(0)).dtype

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


def _detached(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=tensor.is_inference())


def _replace(stack: ExitStack, store: MutableMapping[str, Any], key: str, value: Any) -> None:
    if key in store:
        stack.callback(store.__setitem__, key, store[key])
    else:
        stack.callback(store.pop, key, None)
    store[key] = value
