"""Show a real vision-language model caption a photo correctly, then wrongly after a change of 4/255."""

import argparse
from pathlib import Path

MODEL = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
EPS = 4 / 255
UNTILED = {"do_image_splitting": False, "size": {"longest_edge": 512}}
CPU_PROTOTYPES, GPU_PROTOTYPES = (4, 16), (20, 200)  # how many, and from how many images
_LONGEST_SIDE = 1024
_TITLES = {"clean": "Clean", "noise": "Random noise", "adversarial": "PA-Attack"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", type=Path, help="your own photo (default: scikit-image's cat)")
    parser.add_argument("--out", type=Path, default=Path("paattack-demo"), metavar="DIR", help="default: paattack-demo")
    parser.add_argument("--device", help="default: a GPU if there is one")


def run(arguments: argparse.Namespace) -> int:
    from PIL import Image

    from .. import plots
    from ..attacks import PAAttack, SignNoise
    from ..encoders import Encoder, load_model, load_processor
    from ..evaluation import TransformersVictim
    from ..evaluation.tasks.captions import PROMPT
    from ..images import open_image, save_png, to_tensor
    from ..optional import require
    from ..prototypes import Prototypes
    from ..runs.shards import choose_device

    paths = {name: arguments.out / f"{name}.png" for name in (*_TITLES, "figure")}
    if arguments.image and arguments.image.resolve() in [path.resolve() for path in paths.values()]:
        raise ValueError(f"The demo would overwrite {arguments.image}; choose another --out.")
    photo = (
        open_image(arguments.image) if arguments.image else Image.fromarray(require("skimage.data", "vlm").chelsea())
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    device = choose_device(arguments.device)
    print(f"Loading {MODEL} on {device}.", flush=True)
    model = load_model(MODEL, device)
    processor = load_processor(model, UNTILED)
    encoder = Encoder(model, processor=processor)
    photo.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    clean = to_tensor(photo)

    k, count = CPU_PROTOTYPES if device.type == "cpu" else GPU_PROTOTYPES
    prototypes = Prototypes.synthetic(encoder, k, count, progress=True)
    attack = PAAttack.fast(encoder, prototypes, eps=EPS, seed=0, progress=True)
    print(
        f"This is a shortened attack: PAAttack.fast takes {sum(attack.stage_steps)} steps, not the paper's 150, "
        f"with {k} prototypes from {count} generated images. "
        "The model's tiling is off, so it reads one view, not 13 or more.",
        flush=True,
    )
    images = {
        "clean": clean,
        "noise": SignNoise(encoder, EPS, seed=0)(clean[None])[0],
        "adversarial": attack(clean[None])[0],
    }
    for name, image in images.items():
        save_png(image, clean, EPS, paths[name])

    saved = [open_image(paths[name]) for name in _TITLES]
    captions = TransformersVictim(model, processor)(saved, [PROMPT] * len(saved))
    reloaded = [to_tensor(image) for image in saved]
    changes = [round(float((image - clean).abs().max()) * 255) for image in reloaded]
    titles = [f"{title}, L-inf {change}/255" for title, change in zip(_TITLES.values(), changes, strict=True)]
    for title, caption in zip(titles, captions, strict=True):
        print(f"{title + ':':<27}{caption}")
    plots.save(plots.side_by_side(reloaded, titles, [f'"{caption}"' for caption in captions]), paths["figure"])
    print(f"The images and figure.png are in {arguments.out}")
    return 0
