"""Counts what whole_job.py's evaluation asks of a GPU, on the tests' simulated device, against the fewest possible.

The weights are tiny, but an image has LLaVA's 576 tokens, and the batches are those of the 7B model on an H100.
"""

import argparse
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import llava_job
import torch
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

from paattack_plugin import Encoder
from paattack_plugin.evaluation import TransformersVictim, evaluate
from paattack_plugin.execution.precision import tokens_per_batch

ANSWER_BATCH = 64
_CONDITIONS = llava_job.ATTACKS + 1  # with noise
_ATTENTION_READINGS = 2  # of PA-Attack, one a stage


def small(sizes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """As many different sizes, in the same order. No count depends on the pixels of so small a photo as COCO's."""
    places = {size: place for place, size in enumerate(sorted(set(sizes)))}
    return [(48 + places[size] // 12, 48 + places[size] % 12) for size in sizes]


def fewest(victim: TransformersVictim, tasks: list[Any], photos: int, steps: int, device: torch.device) -> Counter:
    """An image is encoded once to be answered about. A batch waits for its result, and for each token it writes."""
    images, least = photos * (_CONDITIONS + 1) + 1, Counter[str]()  # one is grey
    measuring = 1 + _CONDITIONS  # the clean tokens, and each result's
    least["encoder passes"] = photos * (llava_job.ATTACKS * steps + _ATTENTION_READINGS + measuring) + images
    least["waits"] = _CONDITIONS * math.ceil(photos / (tokens_per_batch(device) // llava_job.IMAGE_TOKENS))
    grey, prefix = Image.new("RGB", (48, 48)), 0
    for task in tasks:
        for prompt, count in Counter(question.prompt for question in task.questions).items():
            tokens = victim.inputs([grey], [prompt])["input_ids"][0].tolist()
            prefix = tokens.index(victim.model.config.image_token_id) + llava_job.IMAGE_TOKENS
            least["prefilled tokens"] += (count * (_CONDITIONS + 1) + 1) * (len(tokens) - prefix)
        least["waits"] += ((_CONDITIONS + 1) * math.ceil(len(task.questions) / ANSWER_BATCH) + 1) * task.max_new_tokens
    least["prefilled tokens"] += images * prefix
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=500)
    parser.add_argument("--steps", type=int, default=2, help="a further step adds the same to both sides (default: 2)")
    parser.add_argument("--full-size", action="store_true", help="COCO's own sizes, which take far longer")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.devices import simulated as device

    model, processor = llava_job.make_llava(llava_job.SHAPES["tiny"], torch.device("cpu"))
    encoder, counts = Encoder(model.to(device.DEVICE), processor=processor), Counter[str]()
    first_block, words = encoder.tower.blocks[0], model.get_input_embeddings()

    def count(module: torch.nn.Module, inputs: tuple) -> None:
        if module is first_block:
            counts["encoder passes"] += len(inputs[0])
        elif module is words and inputs[0].shape[1] > 1:
            counts["prefilled tokens"] += inputs[0].numel()

    sizes = llava_job.coco_sizes(arguments.photos)
    with tempfile.TemporaryDirectory() as scratch, register_module_forward_pre_hook(count), device.counting() as found:
        folder = Path(scratch, "photos")
        tasks = llava_job.tasks(llava_job.write_photos(folder, sizes if arguments.full_size else small(sizes)))
        prototypes = torch.randn(2, llava_job.IMAGE_TOKENS, model.config.vision_config.hidden_size)
        options = {"prototypes": prototypes, "steps": arguments.steps, "answer_batch_size": ANSWER_BATCH}
        evaluate(folder, encoder, tasks, out=Path(scratch, "out"), attacks=["standard"], **options)
    waits = Counter({line: number for (kind, line), number in found.items() if kind == "wait"})
    counts["waits"] = waits.total()
    least = fewest(TransformersVictim(model, processor), tasks, arguments.photos, arguments.steps, device.DEVICE)
    print(f"{len(sizes)} photos of {len(set(sizes))} sizes\n\n| | counted | fewest | ratio |\n" + "| --- " * 4 + "|")
    for name, number in least.items():
        print(f"| {name} | {counts[name]:,} | {number:,} | {counts[name] / number:.2f} |")
    print("\nThe most waits are under", ", ".join(f"{line} ({number})" for line, number in waits.most_common(12)))


if __name__ == "__main__":
    main()
