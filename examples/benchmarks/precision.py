"""What 16-bit products cost in strength: the same attack in each precision, with every result scored in fp32."""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import VIT_S, first_photos, hardware, timed
from torch import Tensor

from paattack_plugin import Encoder, PAAttack, Prototypes, load_model


@torch.no_grad()
def objective(encoder: Encoder, clean: Tensor, attacked: Tensor, prototype: Tensor) -> float:
    """The unweighted mean over one image's tokens of cos(v', p) - cos(v', v)."""
    before, after = encoder.tokens(torch.stack([clean, attacked]))
    return float((F.cosine_similarity(after, prototype) - F.cosine_similarity(after, before)).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("prototypes", type=Path, help="built for the model")
    parser.add_argument("--model", default=VIT_S)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--fast", action="store_true", help="the fast preset, in place of the paper's steps")
    parser.add_argument("--precisions", nargs="+", default=["bf16"], help="to compare with fp32")
    arguments = parser.parse_args()
    encoder = Encoder(load_model(arguments.model))
    prototypes = Prototypes.load(arguments.prototypes)
    x = first_photos(arguments.photos, arguments.count, encoder)
    make = partial(PAAttack.fast if arguments.fast else PAAttack, encoder, prototypes, eps=2 / 255, seed=0)
    print(hardware(encoder.device))
    for precision in ("fp32", *arguments.precisions):
        result, seconds = timed(partial(make(precision=precision).run, x))
        targets = prototypes.tokens[result.prototype_indices]
        values = torch.tensor([objective(encoder, *each) for each in zip(x, result.images, targets, strict=True)])
        by_photo = " ".join(f"{value:.3f}" for value in values)
        print(f"{precision}: {seconds / len(x):.2f} s an image, objective {values.mean():.3f} ({by_photo})", flush=True)


if __name__ == "__main__":
    main()
