"""Seconds a photo to reach the objective of the plain 150-step loop, on ViT-S at 224 px."""

from functools import partial

import torch
from common import VIT_S, Bench, report, timed
from plain_loop import mean_objective, plain_pa_attack

from paattack_plugin import Encoder, PAAttack, Prototypes, load_model
from paattack_plugin.images import open_image, to_tensor

PHOTOS = 4
STEP_COUNTS = (9, 12, 15, 18, 21, 24, 30, 36)


def against_the_plain_loop(bench: Bench) -> None:
    vit, prototypes = load_model(VIT_S, bench.device), Prototypes.load(bench.prototypes)
    x = torch.stack([to_tensor(Encoder(vit).frame(open_image(path))) for path in bench.paths(PHOTOS)]).to(bench.device)
    tokens = prototypes.tokens.to(bench.device)

    def run(attack: object) -> tuple[float, float]:
        attacked, seconds = timed(partial(attack, x))
        return mean_objective(vit, x, attacked, tokens), seconds / PHOTOS

    torch.manual_seed(0)
    for levels in (2, 4):
        eps = levels / 255
        goal, plain = run(lambda x, eps=eps: torch.stack([plain_pa_attack(vit, image, tokens, eps) for image in x]))
        makers = {"PAAttack": PAAttack, "strong": PAAttack.strong} if levels == 2 else {}
        for name, make in {**makers, "fast": PAAttack.fast}.items():
            objective, seconds = run(make(vit, prototypes, eps, seed=0))
            report(f"{name} at {levels}/255, a photo", seconds, plain, f"{objective / goal:.0%} of the plain objective")
        for steps in STEP_COUNTS:
            objective, seconds = run(PAAttack.fast(vit, prototypes, eps, steps=steps, seed=0))
            if objective >= goal:
                report(f"reaching the plain objective at {levels}/255", seconds, plain, f"fast, with {steps} steps")
                break
