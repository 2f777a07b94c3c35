"""Behind a random defence, is a budget of gradients better spent on steps or on draws?"""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from paattack_plugin import Encoder, VEAttack, WhiteBoxAPGD, load_model, to_uint8
from paattack_plugin.defences import drawn
from paattack_plugin.images import find_images, open_image, to_tensor
from paattack_plugin.optimization import ApgdRule

MODEL = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"


class KeptApgdRule(ApgdRule):
    def for_random_values(self):
        return self


def under(seeds, read, images):
    """The same draws for any images."""
    readings = []
    for seed in seeds:
        with drawn(seed):
            readings.append(read(images))
    return torch.stack(readings)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    folder = parser.parse_args().photos
    plain = Encoder(load_model(MODEL))
    encoder = plain.with_defence("resize:0.6")
    x = torch.stack([to_tensor(plain.frame(open_image(folder / name))) for name in find_images(folder)[::37][:6]])
    labels = plain.logits(x).argmax(1)

    def drift(images):
        tokens = (under(range(1000, 1004), encoder.tokens, each) for each in (images, x[: len(images)]))
        return 1 - F.cosine_similarity(*tokens, dim=-1).mean()

    def kept(images):
        return (under(range(1000, 1008), encoder.logits, images).argmax(2) == labels).float().mean()

    print(f"clean: {kept(x):.2f} keep their class")
    for name, make, levels, gradients, photos, score in [
        ("VEAttack.fast", VEAttack.fast, 4, 24, 6, drift),
        ("VEAttack", VEAttack, 4, 24, 6, drift),
        ("VEAttack", VEAttack, 4, 96, 3, drift),
        ("white-box, APGD's rule", partial(WhiteBoxAPGD, step_rule=KeptApgdRule()), 1, 24, 6, kept),
        ("white-box, the presets' rule", WhiteBoxAPGD, 1, 24, 6, kept),
    ]:
        for draws in (1, 2, 4):
            attack = make(encoder, levels / 255, steps=gradients // draws, draws=draws, seed=0)
            images = to_uint8(attack(x[:photos], labels[:photos]), x[:photos], attack.eps) / 255
            print(
                f"{name}, {gradients // draws} steps of {draws} draws: {score.__name__} {score(images):.2f}", flush=True
            )


if __name__ == "__main__":
    main()
