"""Models under FSDP2, whose weights are spread over processes and gathered by hooks around each forward pass."""

from typing import Any

from torch import Tensor, nn

_FSDP = "torch.distributed.fsdp"


def is_sharded(model: nn.Module) -> bool:
    return any(_is_fsdps(hook) for module in model.modules() for hook in module._forward_pre_hooks.values())


def is_shard(weight: Any) -> bool:
    return hasattr(weight, "full_tensor")


def gathered(weight: Any) -> Tensor:
    """The whole weight, detached. For a shard, every process has to ask."""
    return weight.detach().full_tensor() if is_shard(weight) else weight.detach()


def drop_sharding_hooks(module: nn.Module) -> None:
    """For a module that runs on gathered copies. The caller puts its hooks back."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if _is_fsdps(hook)]:
            del hooks[key]


def _is_fsdps(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_FSDP)
