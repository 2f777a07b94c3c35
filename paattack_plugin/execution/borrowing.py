"""Temporary changes to a user's model. Each is undone on the way out, also after Ctrl-C."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .sharding import drop_sharding_hooks, gathered, is_shard

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_PLAIN = (nn.Parameter, Tensor)
_STORES = ("_parameters", "_buffers")
# For some modules, the dtype of a weight by its name.
Casts = Mapping[nn.Module, Callable[[str], torch.dtype]]


@contextmanager
def module_modes(model: nn.Module, training: Callable[[nn.Module], bool] = lambda _: False) -> Iterator[None]:
    """Set each module's flag directly: `train()` is recursive, and some adapters merge weights in it."""
    with ExitStack() as stack:
        for module in model.modules():
            _replace(stack, vars(module), "training", training(module))
        yield


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """The model in eval mode, with no gradients for its weights. Nothing that it does to itself lasts.

    A model that is borrowed already stays as it is, at no cost.
    """
    if isinstance(model._parameters, _LazyStore):
        yield
        return
    with stand_in_weights(model, {}), module_modes(model):
        yield


@contextmanager
def stand_in_weights(model: nn.Module, casts: Casts) -> Iterator[None]:
    """Run on copies, since a forward pass may write to its weights: peft merges a LoRA in place.

    A weight is copied when it is first read, so once a call, and never if its module does not run.
    """
    too_large = _language_modules(model) - casts.keys()
    copies: dict[tuple[int, torch.dtype | None], Tensor] = {}  # tied weights stay tied

    def stand_in(module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        dtype = casts[module](name) if module in casts and tensor.is_floating_point() else tensor.dtype
        if (key := (id(tensor), dtype)) not in copies:
            is_weight = isinstance(tensor, nn.Parameter)
            shared = is_weight and module in too_large and not tensor.is_inference()
            with torch.inference_mode(False):
                made = gathered(tensor).to(dtype, copy=not shared)
                copies[key] = nn.Parameter(made, requires_grad=False) if is_weight else made
        return copies[key]

    with ExitStack() as stack:
        for module in model.modules():
            state = vars(module)
            # Hooks and attributes are put back too: transformers and peft add some as they run.
            containers = [state, *(v for k, v in state.items() if isinstance(v, dict) and k not in _STORES)]
            stack.callback(_restore, [(container, dict(container)) for container in containers])
            drop_sharding_hooks(module)
            for store in _STORES:
                if isinstance(state.get(store), dict):
                    state[store] = _LazyStore(state[store], partial(stand_in, module))
        _merge_attention_adapters(model)
        yield


def _merge_attention_adapters(model: nn.Module) -> None:
    """peft would take this adapter off the weights before the backward pass, which then gives a wrong gradient."""
    layer: Any
    for layer in list(model.modules()):
        wraps_attention = isinstance(layer._modules.get("base_layer"), nn.MultiheadAttention)
        if wraps_attention and hasattr(layer, "merged_adapters") and not (layer.merged or layer.disable_adapters):
            for part in layer.modules():
                if "merged_adapters" in vars(part):
                    part.merged_adapters = []  # its own list stays as it is
            layer.merge([name for name in layer.active_adapters if name in layer.lora_A])


def _language_modules(model: nn.Module) -> set[nn.Module]:
    """A language model may fill the device, so it is not copied, but for the one layer that adapters write to."""
    modules = {part for module in model.modules() if hasattr(type(module), "generate") for part in module.modules()}
    return modules - {
        part for module in modules if isinstance(module, nn.MultiheadAttention) for part in module.modules()
    }


class _LazyStore(dict):
    """A module's parameters or buffers, each replaced as it is first read."""

    def __init__(self, store: dict[str, Any], stand_in: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__(dict.items(store))
        self._store = store
        self._stand_in = stand_in
        # Not None, nor a quantised subclass.
        self._unread = {name for name, each in dict.items(store) if type(each) in _PLAIN or is_shard(each)}

    def __getitem__(self, name: str) -> Any:
        if name in self._unread:
            self[name] = self._stand_in(name, self._store[name])
        return super().__getitem__(name)

    def __setitem__(self, name: str, tensor: Any) -> None:
        self._unread.discard(name)
        super().__setitem__(name, tensor)

    def items(self) -> Any:
        return ((name, self[name]) for name in list(self))

    def values(self) -> Any:
        return (self[name] for name in list(self))


def _restore(saved: list[tuple[dict, dict]]) -> None:
    for container, content in saved:
        # Hooks run in the order of their dictionary, so it is emptied. An object's own attributes never all go.
        for added in list(container) if isinstance(container, OrderedDict) else container.keys() - content.keys():
            del container[added]
        container.update(content)


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        _replace(stack, vars(module), "forward", forward)
        yield


@contextmanager
def replayed(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Each module runs once and then repeats its output, so that two readings of one input share a pass."""

    def once(forward: Callable[..., Any], outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        if not outputs:
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced_forward(module, partial(once, module.forward, [])))
        yield


@contextmanager
def plain_execution(vision: nn.Module, stem: nn.Module, wrapper: nn.Module | None) -> Iterator[None]:
    """Run in this thread, uncompiled and once, which is the only way that hooks see the true pass."""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in vision.modules():
            for flag in ("grad_checkpointing", "gradient_checkpointing"):
                if vars(module).get(flag):
                    _replace(stack, vars(module), flag, False)
        for module in wrapper.modules() if wrapper is not None else ():
            if isinstance(module, PARALLEL_WRAPPERS):
                stack.enter_context(replaced_forward(module, module.module))
        stack.enter_context(stem.register_forward_pre_hook(_match_weights, with_kwargs=True))
        yield


def _match_weights(stem: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    dtype = next(stem.parameters(), torch.empty(0)).dtype

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


def _replace(stack: ExitStack, store: MutableMapping[str, Any], key: str, value: Any) -> None:
    if key in store:
        stack.callback(store.__setitem__, key, store[key])
    else:
        stack.callback(store.pop, key, None)
    store[key] = value
