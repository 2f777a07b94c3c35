"""Whether a victim's loss is that of the function that answers, found by running both."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ...attacks.randomness import uniform_noise
from ...defences import drawn
from ...execution.soundness import check_gradients_pass
from ...images import nearest_levels, to_pillow, to_tensor
from ..tasks import Question

if TYPE_CHECKING:
    from .base import Victim

Received = dict[nn.Module, list[Tensor]]  # the first argument of each call, in the order of first calls

_PROBE_NOISE = 8 / 255  # what a filter or a codec removes, even from a flat picture
_SAME_PIXELS = 0.003  # of their range. Resizing floats, where a file's levels are rounded, stays under it
_COMPARED_ROWS = 64
_WAY_OUT = "Give the change as a defence (see docs/defences.md), or make the victim's `loss` do the same."


def check_loss_follows_answers(victim: "Victim", image: Image.Image, question: Question, device: torch.device) -> None:
    name, clean = type(victim).__name__, to_tensor(image.convert("RGB"))[None]
    levels = nearest_levels(clean + _PROBE_NOISE * uniform_noise(clean, 0).sign())
    photo = (levels / 255).to(device).requires_grad_()
    losses: list[Tensor] = []

    def lose() -> None:
        losses[:] = [victim.loss(photo, [question])]

    with torch.enable_grad():
        in_loss = _received(lose, _first_readers())
        if not losses[0].requires_grad or torch.autograd.grad(losses[0], photo, allow_unused=True)[0] is None:
            raise TypeError(f"No gradient reaches the image from {name}'s loss: it detaches it, or runs under no_grad.")
        if isinstance(victim.model, nn.Module):
            check_gradients_pass(victim.model.modules(), device)
        again = _received(lose, lambda module, _: module in in_loss)
    answering = _received(lambda: victim.answer([to_pillow(levels[0])], [question], 1), lambda m, _: m in again)
    tables = [module for module in again if isinstance(module, nn.Embedding)]
    for reader in again.keys() - tables:
        seen = answering.get(reader, [])
        # Randomness that no seed controls shows between two calls of the loss too.
        if _distance(seen, again[reader]) > _SAME_PIXELS + 1.5 * _distance(in_loss[reader], again[reader]):
            raise ValueError(
                f"{name} gives its model other pixels when it answers than under its loss, so a white-box attack "
                f"would miss that change. {_WAY_OUT}"
            )
    words = max(tables, key=lambda table: table.num_embeddings, default=None)
    if words in answering and not any(_begins(tokens, answering[words][0]) for tokens in again[words]):
        raise ValueError(
            f"{name} gives its model another prompt when it answers than under its loss, so a white-box attack "
            "would miss that change. Override `prompt`, which both use."
        )


def _first_readers() -> Callable[[nn.Module, Tensor], bool]:
    """Chooses the first layer with weights that the photo reaches, and the tables that tokens are looked up in."""
    first: list[nn.Module] = []

    def chooses(module: nn.Module, value: Tensor) -> bool:
        if isinstance(module, nn.Embedding):
            return not value.is_floating_point()
        if not first and value.requires_grad and any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
            first.append(module)
        return module in first

    return chooses


def _received(run: Callable[[], Any], chooses: Callable[[nn.Module, Tensor], bool]) -> Received:
    """The hook is on every module, since a victim need not say which it runs."""
    received = defaultdict(list)

    def record(module: nn.Module, args: tuple) -> None:
        if args and isinstance(args[0], Tensor) and chooses(module, args[0]):
            received[module].append(args[0].detach().clone())

    with (
        torch.compiler.set_stance("force_eager"),
        drawn(0),
        register_module_forward_pre_hook(record),
    ):
        run()
    return dict(received)


def _distance(calls: list[Tensor], others: list[Tensor]) -> float:
    """From views to the nearest among the others, both ways. Tiles may come one at a time, and equal ones once."""
    if not calls or len({call.shape[1:] for call in [*calls, *others]}) > 1:
        return torch.inf
    ours, theirs = (torch.cat(each).flatten(1).float() for each in (calls, others))
    nearest = [
        torch.cdist(rows[:: -(-len(rows) // _COMPARED_ROWS)], among, p=1).amin(1).mean()
        for rows, among in ((ours, theirs), (theirs, ours))
    ]
    return float(max(nearest) / ours.shape[1] / (theirs.max() - theirs.min()).clamp_min(1e-12))


def _begins(tokens: Tensor, start: Tensor) -> bool:
    return torch.equal(tokens.flatten()[: start.numel()], start.flatten())
