"""Running a victim's vision tower once an image, however many prompts the image has."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...execution.borrowing import replaced_forward
from .dialects import BLIP_VQA, dialect_of

Call = tuple[tuple, dict[str, Any]]  # a forward pass's arguments


@dataclass
class _Seen:
    inputs: list[Tensor]
    output: Any


@contextmanager
def each_image_encoded_once(model: Any) -> Iterator[None]:
    """Keeps the tower's output for every image or tile until the block ends, so use it for a few at a time."""
    with ExitStack() as stack:
        vision = model.get_encoder("image")
        stack.enter_context(replaced_forward(vision, _once_an_image(vision.forward, Tensor.clone)))
        for projection in _image_projections(model):
            stack.enter_context(replaced_forward(projection, _once_an_image(projection.forward, Tensor.detach)))
        yield


def _image_projections(model: Any) -> list[nn.Module]:
    """The keys and values through which BLIP-VQA reads an image, which cost more than its tower over ten questions."""
    layers = model.text_encoder.encoder.layer if dialect_of(model) is BLIP_VQA else []
    return [part for layer in layers for part in (layer.crossattention.self.key, layer.crossattention.self.value)]


def _once_an_image(forward: Callable[..., Any], keep: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    seen: dict[str, list[_Seen]] = defaultdict(list)

    def run_one(call: Call) -> Any:
        inputs = _tensors(call)
        alike = seen[repr(tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.sum().item()), call))]
        for each in alike:
            if _all_equal(inputs, each.inputs):
                return each.output
        alike.append(_Seen(list(map(keep, inputs)), forward(*call[0], **call[1])))
        return alike[-1].output

    def run(*args: Any, **kwargs: Any) -> Any:
        outputs = [run_one(call) for call in _single_images((args, kwargs))]
        return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *outputs)

    return run


def _single_images(call: Call) -> Iterator[Call]:
    args, kwargs = call
    if (grids := kwargs.get("grid_thw")) is not None:  # Qwen's tower takes all images' patches as one sequence
        for patches, grid in zip(args[0].split(grids.prod(1).tolist()), grids, strict=True):
            yield (patches,), {**kwargs, "grid_thw": grid[None]}
        return
    for index in range(len(_tensors(call)[0])):
        yield tree_map_only(Tensor, lambda tensor, row=index: tensor[row : row + 1], call)  # type: ignore[misc]


@contextmanager
def equal_batches_encoded_once(model: Any, keep: Callable[[Tensor], Tensor] = lambda output: output) -> Iterator[None]:
    """A later pass over the same pixels shares the first one's graph, so they must come from the same photos."""
    vision: nn.Module = model.get_encoder("image")
    forward = vision.forward
    passes: list[tuple[Call, Any]] = []

    def encode(*args: Any, **kwargs: Any) -> Any:
        inputs = _tensors((args, kwargs))
        output = next((kept for call, kept in passes if _all_equal(inputs, _tensors(call))), None)
        if output is None:
            output = tree_map_only(Tensor, keep, forward(*args, **kwargs))
            passes.append(((args, kwargs), output))
        return tree_map(lambda leaf: leaf, output)  # the caller changes the container

    # transformers gives the model itself when it knows of no tower.
    with nullcontext() if vision is model else replaced_forward(vision, encode):
        yield


def sum_over_one_image(model: Any, photo: Tensor, terms: Iterable[Callable[[], Tensor]]) -> Tensor:
    """The sum of scalars that each run `model` on `photo`, with one pass of the tower, forward and back.

    Each term's gradient is taken as far as the tower at once, so only one language model's graph is ever held.
    """
    sources, cuts = ([photo], [photo]) if photo.requires_grad and torch.is_grad_enabled() else ([], [])

    def cut(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        sources.append(tensor)
        cuts.append(tensor.detach().requires_grad_())
        return cuts[-1]

    values, totals = [], defaultdict[int, Any](int)
    with equal_batches_encoded_once(model, cut):
        for term in terms:
            value = term()
            values.append(value.detach().to(photo.device))
            gradients = torch.autograd.grad(value, cuts, retain_graph=True, allow_unused=True) if cuts else ()
            for index, gradient in enumerate(gradients):
                if gradient is not None:
                    totals[index] += gradient.float()
            del value
    # Each of these is zero, and carries its gradient to the photo.
    carriers = [((sources[i] - sources[i].detach()) * total).sum().to(photo.device) for i, total in totals.items()]
    return torch.stack([*values, *carriers]).sum()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _all_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
