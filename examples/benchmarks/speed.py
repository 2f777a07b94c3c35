"""Time and strength of the three presets against the plain fp32 loop, on pretrained ViT-S/16."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import VIT_S, first_photos, hardware, timed
from matplotlib.figure import Figure
from plain_loop import mean_objective, plain_pa_attack
from torch import Tensor

from paattack_plugin import Encoder, PAAttack, Prototypes, load_model, plots

CURVE_POINTS = 8


def watch(vit: Any, attack: Callable[[], Tensor], steps: int, photos: int) -> tuple[Tensor, float, dict[int, Tensor]]:
    """The result, the seconds, and the images after a few step counts, as the model was fed them."""
    marks = {round(steps * (point / CURVE_POINTS) ** 2) for point in range(CURVE_POINTS)}
    seen: dict[int, list[Tensor]] = {mark: [] for mark in sorted(marks)}
    passes = 0

    def record(_module: object, inputs: tuple[Tensor]) -> None:
        nonlocal passes
        if inputs[0].requires_grad:
            if passes % steps in marks:
                seen[passes % steps].append(inputs[0].detach())
            passes += 1

    with vit.patch_embed.register_forward_pre_hook(record):
        result, seconds = timed(attack)
    undo = Encoder(vit).normalization.undo
    return result, seconds / photos, {mark: undo(torch.cat(images)) for mark, images in seen.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("prototypes", type=Path, help=f"built for {VIT_S}")
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--levels", type=int, nargs="+", default=[2, 4], help="budgets, in 1/255")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    vit = load_model(VIT_S, arguments.device)
    x = first_photos(arguments.photos, arguments.count, Encoder(vit)).to(arguments.device)
    prototypes = Prototypes.load(arguments.prototypes)
    tokens = prototypes.tokens.to(arguments.device)

    def plain(eps: float, steps: tuple[int, int] = (50, 100)) -> Tensor:
        return torch.stack([plain_pa_attack(vit, image, tokens, eps, steps=steps) for image in x])

    torch.manual_seed(0)
    plain(1 / 255, (1, 1))  # warm both paths up
    PAAttack(vit, prototypes, steps=(1, 1))(x)
    print(hardware(arguments.device), f"\n{len(x)} photos\n")
    print("| eps | attack | steps | s an image | sooner | objective | of the plain loop's |", "\n" + "| --- " * 7 + "|")
    figure = Figure(figsize=(5 * len(arguments.levels), 3.6), layout="constrained")
    for levels, axes in zip(arguments.levels, figure.subplots(1, len(arguments.levels), squeeze=False)[0], strict=True):
        runs = {"plain loop": (partial(plain, levels / 255), 150)}
        for name, make in {"PAAttack": PAAttack, "fast": PAAttack.fast, "strong": PAAttack.strong}.items():
            attack = make(vit, prototypes, eps=levels / 255, seed=0)
            runs[name] = (partial(attack, x), sum(attack.stage_steps))
        baseline = None
        for name, (run, steps) in runs.items():
            result, seconds, on_the_way = watch(vit, run, steps, len(x))
            curve = {
                mark: mean_objective(vit, x, images, tokens) for mark, images in {**on_the_way, steps: result}.items()
            }
            baseline = baseline or (seconds, curve[steps])
            print(
                f"| {levels}/255 | {name} | {steps} | {seconds:.2f} | {baseline[0] / seconds:.2f}x "
                f"| {curve[steps]:.3f} | {curve[steps] / baseline[1]:.0%} |",
                flush=True,
            )
            axes.plot([seconds * mark / steps for mark in curve], list(curve.values()), marker=".", label=name)
        axes.set(title=f"eps = {levels}/255", xlabel="Seconds an image", ylabel="Objective")
        axes.legend(loc="lower right")
    if arguments.plot:
        plots.save(figure, arguments.plot)


if __name__ == "__main__":
    main()
