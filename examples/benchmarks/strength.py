"""Seconds a photo to do what the plain 150-step loop does."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from common import VIT_S, Bench, report, timed
from plain_loop import mean_objective, plain_pa_attack
from steps import photos, plain_step

from paattack_plugin import CentroidAttack, Encoder, PAAttack, Prototypes, load_model
from paattack_plugin.images import open_image, to_tensor

PHOTOS = 5
STEP_COUNTS = (12, 15, 18, 21, 24, 30, 36)
CENTROID_STEPS = 4  # which do the damage of the paper's 150; see docs/results.md


def objective_on_vit(bench: Bench) -> None:
    """PAAttack sets the goal: it takes the plain loop's steps, and so spares that loop all photos but one."""
    vit, prototypes = load_model(VIT_S, bench.device), Prototypes.load(bench.prototypes)
    x = torch.stack([to_tensor(Encoder(vit).frame(open_image(path))) for path in bench.paths(PHOTOS)]).to(bench.device)
    tokens = prototypes.tokens.to(bench.device)
    _, plain = timed(lambda: plain_pa_attack(vit, x[0], tokens, 2 / 255))

    def run(attack: PAAttack) -> tuple[float, float]:
        attacked, seconds = timed(partial(attack, x))
        return mean_objective(vit, x, attacked, tokens), seconds / PHOTOS

    for levels in (2, 4):
        eps = levels / 255
        goal, seconds = run(PAAttack(vit, prototypes, eps, seed=0))
        report(f"`PAAttack` at {levels}/255, a photo", seconds, plain, f"objective {goal:.3f}")
        for name in ("strong", "fast") if levels == 2 else ("fast",):
            objective, seconds = run(getattr(PAAttack, name)(vit, prototypes, eps, seed=0))
            report(f"`{name}` at {levels}/255", seconds, plain, f"objective {objective:.3f}")
        for steps in STEP_COUNTS:
            objective, seconds = run(PAAttack.fast(vit, prototypes, eps, steps=steps, seed=0))
            if objective >= goal:
                report(f"reaching `PAAttack`'s objective at {levels}/255", seconds, plain, f"`fast` with {steps} steps")
                break


def damage_to_blip(bench: Bench) -> None:
    folder = bench.scratch / "blip-224"
    subprocess.run([sys.executable, Path(__file__).parents[1] / "blip_224.py", folder], check=True)
    model, x = load_model(f"hf:{folder}", bench.device), photos(bench, (224, 224), 8)
    plain = 150 * plain_step(lambda image: model.vision_model(image[None] * 2 - 1)[0], x[0], 3)
    attack = CentroidAttack.fast(model, Prototypes.synthetic(model, 2, 8), 2 / 255, steps=CENTROID_STEPS)
    seconds = timed(partial(attack, x))[1] / len(x)
    report("the plain loop's damage to BLIP-VQA", seconds, plain, f"`centroid-fast` with {CENTROID_STEPS} steps")
