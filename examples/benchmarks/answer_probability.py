"""Ranks the attacks of an evaluation folder by how far they lower the probability of the right answer.

python examples/benchmarks/answer_probability.py FOLDER --model hf:Salesforce/blip-vqa-base --against pa-fast

An answer flips or does not, but its probability moves on every photo, so this needs far fewer photos than accuracy.
For an answer of several tokens it is the geometric mean over them, and for a caption over all its references.
"""

import argparse
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paattack_plugin import Encoder, load_model, load_processor, read_image
from paattack_plugin.checks import whole_levels
from paattack_plugin.evaluation import make_victim
from paattack_plugin.evaluation.report.samples import Figure, sort_into_samples
from paattack_plugin.evaluation.store import AttackFolder, Store
from paattack_plugin.evaluation.tasks import Question, Task
from paattack_plugin.evaluation.tasks.task import Scored
from paattack_plugin.evaluation.victims.vision_cache import each_image_encoded_once
from paattack_plugin.metrics.srr import FEWEST_RELIABLE_IMAGES, Bootstrap, percentile_interval
from paattack_plugin.runs.shards import choose_device

CLEAN = "clean"
Place = tuple[str, str, int]  # a question's photo, its task, and its number in that task
Asked = dict[Path, dict[tuple[str, Place], Question]]  # by image, so that each is encoded once; then by attack


def with_right_answer(task: Task, question: Question) -> Question:
    has_one = task.is_right(question, "") is not None
    return replace(question, references=(task.target(question),)) if has_one else question


@torch.no_grad()
def probabilities(victim: Any, photo: Tensor, questions: Sequence[Question]) -> list[float]:
    """In points, for a (1, 3, H, W) photo."""
    with victim.holding_model(), each_image_encoded_once(victim.model):
        return [100 * victim.loss(photo, [question]).neg().exp().item() for question in questions]


def label(folder: AttackFolder) -> str:
    steps = sum(folder.settings["steps"])
    return f"{folder.name}:{steps} at {whole_levels(folder.eps)}/255 ({folder.dataset.root.name})"


def questions_by_image(store: Store, figures: Sequence[Figure]) -> Asked:
    """For the clean photos and each attack but the noise."""
    asked: Asked = defaultdict(dict)
    for figure in figures:
        if figure.folder.is_control:
            continue
        questions = store.question_set(figure.entry.questions)
        task, attacked = questions.scorer([]), store.attacked_images(questions, figure.folder, figure.goals)
        for name, images in ((CLEAN, store.clean_images(questions)), (label(figure.folder), attacked)):
            for number, ((photo, question), image) in enumerate(zip(questions, images, strict=True)):
                if image:
                    asked[store.root / image.file][name, (photo, task.name, number)] = with_right_answer(task, question)
    return asked


def check_reads_as_attacked(figures: Sequence[Figure], encoder: Encoder) -> None:
    """Through other preprocessing most of an attack is lost, and without its defence this is another model."""
    own = json.loads(json.dumps(encoder.preprocessing()))
    for figure in figures:
        if figure.victim.defence:
            raise SystemExit("That folder has a victim behind a defence, and this script applies none.")
        settings = figure.folder.settings
        if settings["architecture"] == encoder.tower.architecture and settings["preprocessing"] != own:
            raise SystemExit(
                f"{label(figure.folder)} attacked this model with other processor settings; see --untiled."
            )


def measure(asked: Asked, victim: Any) -> dict[str, dict[Place, float]]:
    found: dict[str, dict[Place, float]] = defaultdict(dict)
    for file, own in asked.items():
        photo = read_image(file)[None].to(victim.model.device)
        for (name, place), value in zip(own, probabilities(victim, photo, [*own.values()]), strict=True):
            found[name][place] = value
    return found


class PairedMeans:
    """Means over questions, in the sample itself and then in resamples of its photos that all attacks share."""

    def __init__(self, photo_of_question: Sequence[str]) -> None:
        photos, self._which = np.unique(photo_of_question, return_inverse=True)
        self.photos = photos.tolist()
        self._bootstrap = Bootstrap(self.photos, seed=0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        def resample(counts: np.ndarray) -> np.ndarray:
            times = counts[:, self._which]
            return times @ values / times.sum(1)

        scored = Scored(self.photos, values.mean(), {}, resample)
        return np.r_[scored.score, self._bootstrap.scores(scored)]


def with_interval(means: np.ndarray, form: str = ".1f") -> str:
    low, high = percentile_interval(means[1:]) or (np.nan, np.nan)
    return f"{means[0]:{form}} [{low:{form}}, {high:{form}}]"


def print_ranking(drops: dict[str, np.ndarray], baseline: np.ndarray, heading: str) -> None:
    print(f"\n| {heading} | drop, points | difference | ratio |\n" + "| --- " * 4 + "|")
    always_harms = np.nanmin(baseline) > 0
    for name, drop in sorted(drops.items(), key=lambda each: -each[1][0]):
        ratio = with_interval(drop / baseline, ".2f") if always_harms else "none: the baseline may do no harm"
        cells = with_interval(drop), with_interval(drop - baseline, "+.1f"), ratio
        print(f"| {name} |", *(f"{cell} |" for cell in cells))


def baseline_of(asked: Asked, name: str | None) -> str:
    labels = sorted({label for own in asked.values() for label, _ in own} - {CLEAN})
    if not labels:
        raise SystemExit("That folder holds no attack but the noise, or is not the output of paattack evaluate.")
    if name is None:
        return labels[0]
    fitting = [each for each in labels if each.startswith((f"{name}:", f"{name} ")) or each.endswith(f"({name})")]
    if len(fitting) != 1:
        raise SystemExit(f"--against {name} fits {len(fitting)} of these attacks: {'; '.join(labels)}.")
    return fitting[0]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="the output of paattack evaluate")
    add("--model", required=True, help="the transformers model to ask")
    add("--untiled", action="store_true", help="give SmolVLM one view of 512 px")
    add("--against", help="the baseline, as NAME, NAME:STEPS or its folder in images/ (default: the first by name)")
    add("--sets", type=int, default=1, help="also rank the worst case of each set of up to this many attacks")
    add("--device", help="default: a GPU if there is one")
    options = parser.parse_args(arguments)

    store = Store(options.folder)
    latest = [figure for sample in sort_into_samples(store)[:1] for figure in sample.figures]
    asked = questions_by_image(store, latest)
    against = baseline_of(asked, options.against)
    model = load_model(options.model, choose_device(options.device))
    untiled = {"do_image_splitting": False, "size": {"longest_edge": 512}} if options.untiled else {}
    processor = load_processor(model, untiled)
    check_reads_as_attacked(latest, Encoder(model, processor=processor))
    found = measure(asked, make_victim(model, processor))
    places = [place for place in found[CLEAN] if all(place in each for each in found.values())]
    values = {name: np.array([own[place] for place in places]) for name, own in found.items()}
    clean, means = values.pop(CLEAN), PairedMeans([photo for photo, *_ in places])
    drops = {name: means(clean - own) for name, own in values.items()}
    photos = len(means.photos)
    print(f"{len(places)} questions on {photos} photos; the right answer's probability is {clean.mean():.1f}%.")
    print(f"Brackets hold paired 95% intervals. Differences and ratios are to {against}.")
    if photos < FEWEST_RELIABLE_IMAGES:
        print(f"With fewer than {FEWEST_RELIABLE_IMAGES} photos, the intervals are too narrow.")
    print_ranking(drops, drops[against], "attack")
    for size in range(2, min(options.sets, len(values)) + 1):
        sets = itertools.combinations(sorted(values), size)
        worst = {", ".join(each): means(clean - np.min([values[name] for name in each], 0)) for each in sets}
        print_ranking(worst, drops[against], f"worst case of {size}")


if __name__ == "__main__":
    main()
