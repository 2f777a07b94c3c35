"""Seconds for one step on one photo. The plain step is the model's stock forward and backward pass, in fp32."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import BLIP, SIGLIP, SMOLVLM, VIT_S, Bench, clock, report, timed
from plain_loop import patch_tokens
from torch import Tensor
from torchvision.transforms.functional import center_crop, resize

from paattack_plugin import Encoder, VEAttack, load_model, load_processor, read_image
from paattack_plugin.attacks import EncoderAttack, make_attack

PHOTO, LARGE_PHOTO = (480, 640), (1500, 2000)


def photos(bench: Bench, size: tuple[int, int], count: int) -> Tensor:
    resized = [resize(read_image(path), list(size)).clamp(0, 1) for path in bench.paths(count)]
    return (torch.stack(resized).to(bench.device) * 255).round() / 255


def our_step(attack: EncoderAttack, x: Tensor, labels: Any = None) -> float:
    """The median time from one step to the next, which leaves out what a call does once."""
    marks: list[float] = []

    def mark(_module: object, inputs: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        if next(iter([*inputs, *named.values()])).requires_grad:
            marks.append(clock())

    with attack.encoder.tower.stem.register_forward_pre_hook(mark, with_kwargs=True):
        attack(x, labels)
    starts = marks[:: len(marks) // sum(attack.stage_steps)]
    return statistics.median(torch.tensor(starts, dtype=torch.float64).diff().tolist()) / len(x)


def plain_step(tokens: Callable[[Tensor], Tensor], image: Tensor, repeats: int = 9) -> float:
    def step() -> Tensor:
        current = image.clone().requires_grad_()
        features = tokens(current)
        (gradient,) = torch.autograd.grad(F.cosine_similarity(features, features.detach() + 1, dim=-1).sum(), current)
        return (current.detach() + gradient.sign() / 255).clamp(image - 4 / 255, image + 4 / 255).clamp(0, 1)

    return statistics.median(timed(step)[1] for _ in range(repeats))


def vit_tokens(vit: Any, image: Tensor) -> Tensor:
    return patch_tokens(vit, image if image.shape[1:] == (224, 224) else center_crop(resize(image, [248]), [224]))


def tower_tokens(tower: Any, processor: Any, image: Tensor) -> Tensor:
    pixels = processor.image_processor(image * 255, return_tensors="pt")["pixel_values"]
    return tower(pixels.reshape(-1, *pixels.shape[-3:]))[0]


def sizes(bench: Bench) -> None:
    vit, smallest = load_model(VIT_S, bench.device), None
    for size in ((224, 224), PHOTO, LARGE_PHOTO):
        x = photos(bench, size, min(16, Encoder(vit).batch_size(torch.empty(0, 3, *size))))
        plain = plain_step(partial(vit_tokens, vit), x[0])
        for batch in (x, x[:1]):
            seconds = our_step(make_attack("pa-fast", vit, bench.prototypes, steps=12), batch)
            smallest = smallest or seconds
            note = f"{seconds / smallest:.2f}x the first row"
            report(f"ViT-S step, {size[1]} x {size[0]}, batch {len(batch)}", seconds, plain, note)


def attacks(bench: Bench) -> None:
    vit, x = load_model(VIT_S, bench.device), photos(bench, (224, 224), 8)
    plain = plain_step(partial(vit_tokens, vit), x[0])
    options = {"steps": 7, "target": x[-1], "text_embeddings": torch.randn(3, vit.num_features)}
    for name in ("pa", "centroid-fast", "veattack", "attackvlm", "mix", "m-attack", "apgd"):
        report(
            f"ViT-S step of {name}", our_step(make_attack(name, vit, bench.prototypes, **options), x, [0] * 8), plain
        )
    compiled = make_attack("pa", vit, bench.prototypes, steps=12, compile=True)
    seconds, whole = timed(lambda: our_step(compiled, x))
    report("ViT-S step of pa, compiled", seconds, plain, f"after {whole - 12 * len(x) * seconds:.0f} s of compiling")
    siglip = load_model(SIGLIP, bench.device)
    plain = plain_step(lambda image: siglip.vision_model(image[None] * 2 - 1)[0], x[0], 3)
    report("SigLIP step of vt", our_step(make_attack("vt", siglip, steps=4), x[:4], ["a photo"] * 4), plain)


def models(bench: Bench) -> None:
    blip, smolvlm = (load_model(name, bench.device) for name in (BLIP, SMOLVLM))
    untiled = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    for label, model, settings, size, steps in [
        ("BLIP-VQA step, 640 x 480", blip, {}, PHOTO, 5),
        ("SmolVLM step, 512 x 512, tiling off", smolvlm, untiled, (512, 512), 5),
        ("SmolVLM step, 640 x 480 as 5 views", smolvlm, {"size": {"longest_edge": 1024}}, PHOTO, 2),
    ]:
        processor = load_processor(model, settings)
        encoder = Encoder(model, processor=processor)
        x = photos(bench, size, min(16, encoder.batch_size(torch.empty(0, 3, *size))))
        plain = plain_step(partial(tower_tokens, encoder.tower.module, processor), x[0], steps // 2)
        report(label, our_step(VEAttack.fast(encoder, steps=steps), x), plain)


def centroids(bench: Bench) -> None:
    """The two take turns, so that other load on the machine slows both alike."""
    blip, x = load_model(BLIP, bench.device), photos(bench, PHOTO, 1)
    prototypes = torch.randn(2, *Encoder(blip).tokens(x).shape[1:])
    pair = [make_attack(name, blip, prototypes, steps=4) for name in ("centroid-fast", "veattack-fast")]
    rounds = [[our_step(attack, x) for attack in pair] for _ in range(3)]
    centroid, veattack = map(statistics.median, zip(*rounds, strict=True))
    report("BLIP-VQA step of centroid-fast, 640 x 480", centroid, note=f"{centroid / veattack:.3f}x veattack-fast's")
