"""A folder of four photos, and victims and attacks whose scores can be worked out by hand."""

import json
from functools import partial

import numpy as np
import torch
from transformers import AutoProcessor

from paattack_plugin import Encoder
from paattack_plugin.attacks import SignNoise
from paattack_plugin.evaluation import Vqa, evaluate
from paattack_plugin.images import open_image
from tests import annotations, tiny
from tests.annotations import NAMES


class Brittle:
    """Right about a photo that is clean or that `holds`; otherwise it says `wrong`. To grey it says no."""

    def __init__(self, folder, wrong="no", holds=lambda photo, change: photo == 0):
        self.clean = [np.asarray(open_image(folder / name)).astype(int) for name in NAMES]
        self.wrong = wrong
        self.holds = holds
        self.seen = []

    def __call__(self, images, prompts):
        self.seen += zip((image.tobytes() for image in images), prompts, strict=True)
        return [self.answer(np.asarray(image), prompt) for image, prompt in zip(images, prompts, strict=True)]

    def answer(self, pixels, prompt):
        if np.ptp(pixels) == 0:
            return "no"
        photo = int(np.argmin([np.abs(pixels - clean).max() for clean in self.clean]))
        change = pixels - self.clean[photo]
        if change.any() and not self.holds(photo, change):
            return self.wrong
        return "dog" if "animal" in prompt else "yes" if "dog" in prompt else "no"


class Tint(SignNoise):
    """Raises one colour, so that a victim can tell which attack it faces."""

    def __init__(self, channel, *args, **options):
        super().__init__(*args, seed=options["seed"], eps=options["eps"])
        self.channel = channel

    def settings(self):
        return {**super().settings(), "channel": self.channel}

    def perturb(self, encoder, clean, *_):
        return self._unstepped(clean + self.eps * (torch.arange(3) == self.channel).view(3, 1, 1))


RED, GREEN, BLUE = (partial(Tint, channel) for channel in range(3))


def fooled_by(*photos_by_channel):
    """For Brittle's `holds`: a tint fools it on these photos, and any other change on none."""

    def holds(photo, change):
        channels = np.flatnonzero(change.any((0, 1)))
        return len(channels) > 1 or photo not in photos_by_channel[channels[0]]

    return holds


class Setting:
    def __init__(self, root):
        self.root = root
        self.out = root / "out"
        self.photos = tiny.write_images(root / "photos", NAMES)
        self.model = tiny.vit()

    def victim(self, **options):
        return Brittle(self.photos, **options)

    def run(self, victims, kinds=(Vqa,), tasks=(), **options):
        tasks = tasks or [kind(*getattr(annotations, kind.name)(self.root)) for kind in kinds]
        options = {"attacks": ["veattack"], "steps": 2, "precision": "fp32", "out": self.out, **options}
        victims = victims if isinstance(victims, dict) else {"brittle": victims}
        return evaluate(self.photos, self.model, tasks, victims=victims, **options)


def save_yes_or_no_llava(folder, seed=0):
    """A small LLaVA whose answers can be read: one word, yes or no."""
    name, model = tiny.save_llava(folder, seed), tiny.llava(seed)
    yes, no = tiny.WORDS.index("yes"), tiny.WORDS.index("no")
    photos = list(map(tiny.pillow, tiny.images(4, (40, 48))))
    prompts = ["<image> Is there a dog?\nAnswer Yes or No."] * len(photos)
    inputs = AutoProcessor.from_pretrained(folder)(images=photos, text=prompts, return_tensors="pt")
    with torch.no_grad():
        states = model.model(**inputs).last_hidden_state[:, -1]
        # One of these photos gets a no, so the answer depends on the picture.
        direction = torch.linalg.pinv(states) @ torch.tensor([1.0, -1, 1, 1])
        model.lm_head.weight[:] = 0
        model.lm_head.weight[yes], model.lm_head.weight[no] = direction, -direction
    model.generation_config.eos_token_id = [yes, no]
    model.save_pretrained(folder)
    return name


def by_attack(entries, key, **wanted):
    return {each["attack"]: each[key] for each in entries if each.items() >= wanted.items()}


def classified(root, model, count=24):
    """Photos in the folder of the class that the model gives them."""
    encoder = Encoder(model, processor="stock")
    for label in range(5):
        (root / str(label)).mkdir(parents=True)
    for index, image in enumerate(tiny.images(count, (40, 48))):
        with torch.no_grad():
            tiny.pillow(image).save(root / str(int(encoder.logits(image[None]).argmax())) / f"{index}.png")
    return root


def all_rows(results):
    return [row for sample in (results, *results["earlier_samples"]) for row in sample["rows"]]


def figure(row):
    """What a row says, less the time that it took and the names that only tell it from its neighbours."""
    return {name: value for name, value in row.items() if name not in ("seconds", "label", "folder", "attacks")}


def transcript(out):
    return [json.loads(line) for line in (out / "answers.jsonl").read_text().splitlines()]
