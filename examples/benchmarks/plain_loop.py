"""Algorithm 1 as the paper writes it: fp32, one image at a time, the model's stock forward pass.

It shares no code with the package. The tests use it as their oracle and the benchmarks as their baseline.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def patch_tokens(vit: Any, image: Tensor) -> Tensor:
    mean, std = (torch.tensor(vit.pretrained_cfg[key]).view(3, 1, 1).to(image) for key in ("mean", "std"))
    return vit.forward_features(((image - mean) / std)[None])[0, vit.num_prefix_tokens :]


def class_attention(vit: Any, image: Tensor) -> Tensor:
    """Eq. 8 in the middle block of a plain timm ViT."""
    attention = vit.blocks[len(vit.blocks) // 2].attn
    seen = []
    with attention.qkv.register_forward_hook(lambda _module, _inputs, qkv: seen.append(qkv)), torch.no_grad():
        patch_tokens(vit, image)
    queries, keys, _ = seen[0][0].unflatten(-1, (3, attention.num_heads, -1)).permute(1, 2, 0, 3)
    scores = torch.einsum("hd,hnd->hn", queries[:, 0], keys) / keys.shape[-1] ** 0.5
    return scores.softmax(-1).mean(0)[vit.num_prefix_tokens :]


def farthest_prototype(tokens: Tensor, prototypes: Tensor) -> Tensor:
    return prototypes[F.cosine_similarity(tokens, prototypes, dim=-1).mean(-1).argmin()]


def plain_pa_attack(
    vit: Any,
    image: Tensor,
    prototypes: Tensor,
    eps: float,
    alpha: float = 1 / 255,
    steps: Sequence[int] = (50, 100),
    temperature: float = 1 / 20,
    guidance_weight: float = 1.0,
    random_start: bool = True,
) -> Tensor:
    """Attack one (3, H, W) image."""
    with torch.no_grad():
        clean = patch_tokens(vit, image)
    prototype = farthest_prototype(clean, prototypes)
    current = (image + torch.empty_like(image).uniform_(-eps, eps)).clamp(0, 1) if random_start else image
    for stage, count in enumerate(steps):
        weights = torch.softmax(class_attention(vit, current if stage else image) / temperature, dim=0)
        for _ in range(count):
            current = current.detach().requires_grad_()
            tokens = patch_tokens(vit, current)
            terms = -F.cosine_similarity(clean, tokens) + guidance_weight * F.cosine_similarity(tokens, prototype)
            (gradient,) = torch.autograd.grad((weights * terms).sum(), current)
            current = (current.detach() + alpha * gradient.sign()).clamp(image - eps, image + eps).clamp(0, 1)
    return current


@torch.no_grad()
def mean_objective(vit: Any, images: Tensor, attacked: Tensor, prototypes: Tensor) -> float:
    """The unweighted mean over images and tokens of cos(v', p) - cos(v', v)."""
    values = []
    for image, adversarial in zip(images, attacked, strict=True):
        clean, tokens = patch_tokens(vit, image), patch_tokens(vit, adversarial)
        prototype = farthest_prototype(clean, prototypes)
        values.append((F.cosine_similarity(tokens, prototype) - F.cosine_similarity(tokens, clean)).mean())
    return float(torch.stack(values).mean())
