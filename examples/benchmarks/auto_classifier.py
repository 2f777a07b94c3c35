"""`auto` beside torchattacks' AutoAttack, with nine targets, on an ImageNet classifier. Times are process times.

python examples/benchmarks/auto_classifier.py PHOTOS --eps 0.25/255
Each photo's name holds its WordNet id. Only photos that the model gets right are attacked.
"""

import argparse
import re
import time
from itertools import islice
from pathlib import Path

import timm
import torch
import torchattacks
from torchvision.transforms import Compose

from paattack_plugin import load_model
from paattack_plugin.evaluation.auto import WhiteBoxAuto
from paattack_plugin.images import find_images, open_image


def right_photos(folder: Path, model, frame, device):
    synsets = timm.data.ImageNetInfo().label_names()
    for name in reversed(find_images(folder)):  # the stages were tuned on the first
        photo, label = frame(open_image(folder / name)).to(device), synsets.index(re.findall(r"n\d{8}", name)[0])
        if model(photo[None]).argmax() == label:
            yield photo, label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("photos", type=Path)
    add("--model", default="timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    add("--eps", type=lambda text: float(text.removesuffix("/255")) / 255, required=True, help="such as 0.25/255")
    add("--count", type=int, default=32)
    add("--batch-size", type=int, default=8)
    add("--attack", action="append", choices=("auto", "autoattack"), help="repeatable (default: both)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    bare = load_model(options.model, options.device).requires_grad_(False)
    *framing, normalize = timm.data.create_transform(**timm.data.resolve_model_data_config(bare)).transforms
    model = torch.nn.Sequential(normalize, bare).eval()
    photos, labels = zip(
        *islice(right_photos(options.photos, model, Compose(framing), options.device), options.count), strict=True
    )
    x, y = torch.stack(photos), torch.tensor(labels, device=options.device)
    attacks = {
        "auto": WhiteBoxAuto(model, options.eps, seed=0, batch_size=options.batch_size),
        "autoattack": torchattacks.AutoAttack(model, eps=options.eps, n_classes=10, seed=0),  # so nine targets
    }
    for name in options.attack or attacks:
        left, seconds = [], 0.0
        for rows in torch.arange(len(x)).split(options.batch_size):
            started = time.process_time()
            found = attacks[name](x[rows], y[rows])
            seconds += time.process_time() - started
            assert (found - x[rows]).abs().max() <= options.eps + 1e-6
            left += rows[(model(found).argmax(1) == y[rows]).cpu()].tolist()
            print(f"{name}: {len(left)} of {rows[-1] + 1} still right after {seconds:.0f} s: {left}", flush=True)


if __name__ == "__main__":
    main()
