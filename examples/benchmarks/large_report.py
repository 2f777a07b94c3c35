"""Time `paattack report` on a generated evaluation folder: 5,000 images under 24 conditions by default."""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from paattack_plugin.evaluation.store import Answer, Photo, QuestionSet, Run, Store, TaskEntry, VictimEntry, answer_key
from paattack_plugin.evaluation.tasks import Question
from paattack_plugin.files import name_hash
from paattack_plugin.goals import Goal

ATTACKS = ("noise", "first", "second", "third", "fourth", "fifth")
BUDGETS = (1, 2, 4, 8)
WORDS = [f"thing {number}" for number in range(300)]
KINDS = {"pope": "Pope", "vqa": "Vqa"}


def question(task: str, image: str, chance: random.Random) -> Question:
    if task == "pope":
        return Question(image, f"Is there a {chance.choice(WORDS)}?", (chance.choice(["yes", "no"]),))
    return Question(image, f"What is {chance.random()}?", tuple(chance.choices(chance.sample(WORDS, 2), k=10)))


def generate(store: Store, task: str, images: int, questions: int) -> None:
    """Every image file of a folder is a link to one 640 x 480 picture, so that this takes little space."""
    chance = random.Random(0)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (480, 640, 3), dtype=np.uint8))
    names = [f"COCO_val2014_{number:012}.jpg" for number in range(images)]
    photos = {name: Photo(name_hash(name) * 2, name_hash(name, "pixels"), "", name) for name in names}
    asked = {name: [question(task, name, chance) for _ in range(questions)] for name in names}
    sample, log = QuestionSet(task, KINDS[task], 10, asked, photos), store.answers("victim")
    store.claim()
    store.add_question_set(sample)
    protocol, entry = {"keep_size": True, "max_side": None, "seed": 0}, TaskEntry(sample.key, None, {}, [])
    run = Run(
        "model", False, protocol, None, {task: entry}, {"model": VictimEntry("victim", True)}, [], [], {}, [*ATTACKS]
    )

    def write(files: list[Path], keys: dict[str, str], errors: float) -> None:
        files[0].parent.mkdir(parents=True)
        picture.save(files[0])
        for file in files[1:]:
            os.link(files[0], file)
        wrong = WORDS if task == "vqa" else ["Yes", "No"]
        texts = (chance.choice(wrong if chance.random() < errors else each.references) for _, each in sample)
        log.add((answer_key(keys[name], q.prompt, 10), Answer(q.prompt, next(texts))) for name, q in sample)

    clean = {name: photo.pixels for name, photo in photos.items()}
    write([store.root / store.clean(key).file for key in clean.values()], clean, 0.1)
    for attack, levels in ((attack, levels) for attack in ATTACKS for levels in BUDGETS):
        folder = store.folder_for(attack, Goal.NOTHING, {"eps": levels / 255, "steps": [24]}, None, None, "model")
        keys = {name: name_hash(name, folder.id) * 2 for name in names}
        write([folder.dataset.adversarial(name) for name in names], keys, levels / 10)
        shared = {"linf": levels / 255, "seconds": 1.0, "precision": "fp32"}
        with (folder.dataset.root / "manifest.jsonl").open("w") as manifest:
            for name, key in keys.items():
                files = {"adversarial": f"adversarial/{name}.png", "adversarial_sha256": key}
                print(
                    json.dumps({"source": name, "source_sha256": photos[name].source, **files, **shared}), file=manifest
                )
        run.add("model", task, folder.id, None)
    store.add_run(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=KINDS, default="vqa")
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--questions", type=int, default=1, help="for each image")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        generate(Store(Path(out)), arguments.task, arguments.images, arguments.questions)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "paattack_plugin", "report", out], check=True, stdout=subprocess.DEVNULL)
        seconds, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"report: {seconds:.1f} s ({used.ru_utime + used.ru_stime:.1f} s of CPU), {used.ru_maxrss / 1e6:.2f} GB at most"
    )


if __name__ == "__main__":
    main()
