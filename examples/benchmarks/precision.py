"""How closely the 16-bit paths follow the fp32 step on pretrained ViT-S/16. It also runs where they are emulated."""

import argparse
from pathlib import Path

from common import VIT_S, first_photos

from paattack_plugin import Encoder, PAAttack, load_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("prototypes", type=Path, help=f"built for {VIT_S}")
    arguments = parser.parse_args()
    encoder = Encoder(load_model(VIT_S))
    x = first_photos(arguments.photos, 1, encoder)
    # One step that crosses the whole ball leaves each pixel on the side that its gradient points to.
    sides = {
        precision: PAAttack(encoder, arguments.prototypes, alpha=8 / 255, steps=1, seed=0, precision=precision)(x) > x
        for precision in ("fp32", "bf16", "fp16")
    }
    for precision in ("bf16", "fp16"):
        print(f"{precision}: {(sides[precision] == sides['fp32']).float().mean():.1%} of pixels step as in fp32")
