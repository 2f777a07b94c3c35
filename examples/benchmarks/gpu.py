"""Seconds an image for 150 steps on ViT-L/14 at 224 px. Random weights, so it needs no download."""

import argparse
import itertools
from functools import partial

import timm
import torch
from common import hardware, report, timed
from plain_loop import plain_pa_attack

from paattack_plugin import Encoder, PAAttack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--steps", type=int, nargs=2, default=(50, 100))
    arguments = parser.parse_args()
    device, steps = arguments.device, tuple(arguments.steps)
    vit = timm.create_model("vit_large_patch14_clip_224").to(device).eval()
    encoder = Encoder(vit, feature_layer=-1)
    x, prototypes = torch.rand(arguments.images, 3, 224, 224, device=device), torch.randn(20, 256, 1024, device=device)
    plain_pa_attack(vit, x[0], prototypes, 4 / 255, steps=(1, 1))
    _, plain = timed(lambda: plain_pa_attack(vit, x[0], prototypes, 4 / 255, steps=steps))
    print(hardware(device))
    for batch, compile in itertools.product((x, x[:1]), (False, True)):
        attack = PAAttack(encoder, prototypes, steps=(2, 2), batch_size=len(batch), compile=compile)
        attack(batch)  # compiles, and records the graphs
        attack.steps = steps
        report(f"batch {len(batch)}, compile={compile}", timed(partial(attack, batch))[1] / len(batch), plain)


if __name__ == "__main__":
    main()
