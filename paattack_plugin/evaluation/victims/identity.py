"""Everything about a local model and its processor that can change an answer."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from ...files import name_hash

# Where a model lies, and its mode, which we set.
_UNRELATED = {"name_or_path", "_name_or_path", "hf_device_map", "training", "pretrained_cfg", "default_cfg"}
_ADAPTER_STATE = {"_active_adapter", "_disable_adapters"}
_LIBRARIES = {"torch", "transformers", "timm", "open_clip", "peft", "accelerate", "paattack_plugin"}


def model_digest(model: nn.Module) -> str:
    """Of every weight, in its dtype, and of every module's class, settings and adapters."""
    names, modules = zip(*model.named_modules(), strict=True)
    with ThreadPoolExecutor(4) as pool:  # hashing releases the interpreter's lock
        weights = list(pool.map(_weights, modules))
    return name_hash(names, weights, [(type(module).__qualname__, _settings(module)) for module in modules])


def processor_digest(processor: Any) -> str:
    """Of a transformers processor's settings, chat template and tokenizers."""
    parts = {name: _tokenizer(part) for name, part in vars(processor).items() if hasattr(part, "get_vocab")}
    images = getattr(processor, "image_processor", processor)
    stated = [processor.to_dict(), *(getattr(processor, name, None) for name in ("chat_template", "images_kwargs"))]
    return name_hash(described([type(processor), type(images), stated, parts]))


def runs_own_code(*parts: Any) -> bool:
    """Whether a user's class, hook or patched method takes part. We cannot see all that those read."""
    return any(_is_foreign(code) for part in parts for code in _code(part))


def described(value: Any) -> Any:
    """JSON values that stay the same from one process to the next."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return sorted([str(key), described(item)] for key, item in value.items() if key not in _UNRELATED)
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(described, value), key=repr)
    if isinstance(value, Tensor):
        return _tensor(value)
    if hasattr(value, "to_dict") and not isinstance(value, type):
        return described(value.to_dict())
    return getattr(value, "__qualname__", type(value).__qualname__)


def _weights(module: nn.Module) -> list[Any]:
    own = {**module._parameters, **module._buffers}
    if packed := getattr(module, "_weight_bias", None):  # torch's own quantised layers
        own |= dict(zip(("weight", "bias"), packed(), strict=True))
    hook = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):  # accelerate leaves an empty tensor where it offloads one
        if offloaded := getattr(each, "weights_map", None):
            own |= {name: offloaded[name] for name, tensor in own.items() if tensor is not None and tensor.is_meta}
    return described(own)


def _tensor(tensor: Tensor) -> list[str]:
    values = tensor.detach()
    if values.is_quantized or type(values) is not Tensor:
        values = values.dequantize()
    content = b"" if values.is_meta else values.cpu().contiguous().flatten().view(torch.uint8).numpy().data
    return [str(tensor.dtype), str(tuple(tensor.shape)), hashlib.sha256(content).hexdigest()]


def _settings(module: nn.Module) -> Any:
    """Tensors and functions among the attributes are caches and accelerate's patches, not settings."""
    settings = {
        name: value
        for name, value in vars(module).items()
        if (not name.startswith("_") or name in _ADAPTER_STATE)
        and not (value is None or isinstance(value, Tensor) or callable(value))
    }
    hooks = [code for code in _code(module) if _is_foreign(code)]
    return described([settings, hooks, getattr(settings.get("config"), "_attn_implementation", None)])


def _tokenizer(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"vocabulary": sorted(tokenizer.get_vocab().items())}
    rules |= {"padding": None, "truncation": None}  # these hold the last call's arguments
    return name_hash(rules, described([tokenizer.special_tokens_map, tokenizer.chat_template]))


def _code(part: Any) -> Iterator[Any]:
    yield type(part)
    state = getattr(part, "__dict__", {})
    yield from (value for name, value in state.items() if callable(value) and hasattr(type(part), name))
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        yield from state.get(hooks, {}).values()


def _is_foreign(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").partition(".")[0] not in _LIBRARIES
