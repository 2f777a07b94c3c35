"""Seconds an image for 150 steps on ViT-L/14 at 224 px. Random weights, so it needs no download."""

import argparse

import timm
import torch
from common import hardware, timed
from plain_loop import plain_pa_attack

from paattack_plugin import PAAttack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--steps", type=int, nargs=2, default=(50, 100))
    arguments = parser.parse_args()
    device, steps = arguments.device, tuple(arguments.steps)
    vit = timm.create_model("vit_large_patch14_clip_224").to(device).eval()
    x, prototypes = torch.rand(arguments.images, 3, 224, 224, device=device), torch.randn(20, 256, 1024, device=device)
    PAAttack(vit, prototypes, steps=(1, 1), batch_size=len(x))(x)
    plain_pa_attack(vit, x[0], prototypes, 4 / 255, steps=(1, 1))
    _, plain = timed(lambda: plain_pa_attack(vit, x[0], prototypes, 4 / 255, steps=steps))
    _, ours = timed(lambda: PAAttack(vit, prototypes, steps=steps, batch_size=len(x))(x))
    print(hardware(device))
    print(f"plain loop {plain:.3f} s an image; PAAttack {ours / len(x):.3f} s an image ({plain * len(x) / ours:.1f}x)")


if __name__ == "__main__":
    main()
