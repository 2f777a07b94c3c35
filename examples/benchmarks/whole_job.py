"""Times one whole evaluation (`standard`, a caption and six questions a photo) beside the plain way.

On a GPU it has LLaVA-1.5-7B's shape and 500 photos, and on a CPU a small shape and 4. The weights are random.
"""

import argparse
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import llava_job
import timm
import torch
from common import hardware, report, timed
from plain_loop import plain_pa_attack

from paattack_plugin import Encoder, read_image
from paattack_plugin.evaluation import evaluate
from paattack_plugin.images import open_image
from paattack_plugin.runs.shards import choose_device

PARTS = {
    "reading the photos, and writing clean ones": "candidates.Candidates.draw",
    "attacks, with their files": "command.fill",
    "answers": "command.ask",
    "scoring and the report": "run.write_outputs",
}
_IMAGES_OF_A_PHOTO = llava_job.ATTACKS + 2  # clean, and with noise
_SAMPLE_SECONDS = 0.1


@contextmanager
def timing_parts() -> Iterator[Counter]:
    seconds: Counter = Counter()

    def timing(part: str, work: Callable) -> Callable:
        def run(*args: Any, **kwargs: Any) -> Any:
            result, taken = timed(partial(work, *args, **kwargs))
            seconds[part] += taken
            return result

        return run

    with ExitStack() as stack:
        for part, path in PARTS.items():
            name = f"paattack_plugin.evaluation.{path}"
            stack.enter_context(patch(name, timing(part, pkgutil.resolve_name(name))))
        yield seconds


@contextmanager
def gpu_samples(device: torch.device) -> Iterator[list[float]]:
    """The driver's own figure: the share of each period in which a kernel ran."""
    samples: list[float] = []
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--loop-ms={1000 * _SAMPLE_SECONDS:.0f}"]
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    with tempfile.TemporaryFile() as log, subprocess.Popen(["nvidia-smi", gpu, *query], stdout=log) as watcher:
        try:
            yield samples
        finally:
            watcher.terminate()
        log.seek(0)
        samples += [int(line) / 100 for line in log if line.strip().isdigit()]


@contextmanager
def cpu_samples() -> Iterator[list[float]]:
    """Whether the main thread is in a model's forward or backward pass."""
    samples: list[float] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS / 5):
            frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
            samples.append(any(frame.f_code.co_name in ("_call_impl", "backward") for frame, _ in frames))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def plain_attacks(shape: llava_job.Shape, photo: Path, prototypes: torch.Tensor, steps: int) -> float:
    """Seconds for one photo and as many steps, in fp32 at the encoder's size, up to the block that LLaVA reads."""
    vision, side = shape.vision, 24 * shape.patch
    size = {"embed_dim": vision.width, "depth": vision.layers - 1, "num_heads": vision.heads}
    vit = timm.create_model("vit_large_patch14_clip_336", img_size=side, patch_size=shape.patch, **size)
    image = torch.nn.functional.interpolate(read_image(photo)[None], side)[0].to(prototypes.device)
    attack = partial(plain_pa_attack, vit.to(image.device).eval(), image, prototypes, 2 / 255)
    attack(steps=(1, 1))
    return llava_job.ATTACKS * timed(partial(attack, steps=(steps // 3, steps - steps // 3)))[1]


def plain_answers(model: Any, processor: Any, photo: Path) -> float:
    """Seconds for one photo, with one `generate` a question."""
    ask = partial(llava_job.plain_answer, model, processor, open_image(photo))
    asked = [(q.prompt, task.max_new_tokens) for task in llava_job.tasks([photo.name]) for q in task.questions]
    ask(*asked[1])
    return _IMAGES_OF_A_PHOTO * timed(lambda: [ask(*each) for each in asked])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--shape", choices=llava_job.SHAPES)
    parser.add_argument("--photos", type=int)
    parser.add_argument("--steps", type=int, default=llava_job.STEPS)
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    on_gpu = device.type == "cuda"
    shape = llava_job.SHAPES[arguments.shape or ("7b" if on_gpu else "small")]
    count = arguments.photos or (500 if on_gpu else 4)
    model, processor = llava_job.make_llava(shape, device, torch.float16 if on_gpu else torch.float32)
    prototypes = torch.randn(20, llava_job.IMAGE_TOKENS, shape.vision.width)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "photos")
        names = llava_job.write_photos(folder, llava_job.coco_sizes(count))
        plain = {
            "attacks, with their files": count
            * plain_attacks(shape, folder / names[0], prototypes.to(device), arguments.steps),
            "answers": count * plain_answers(model, processor, folder / names[0]),
        }
        job = partial(evaluate, folder, Encoder(model, processor=processor), llava_job.tasks(names))
        options = {"attacks": ["standard"], "prototypes": prototypes, "steps": arguments.steps}
        with timing_parts() as parts, gpu_samples(device) if on_gpu else cpu_samples() as samples:
            _, seconds = timed(partial(job, out=Path(scratch, "out"), **options))
    print(f"{hardware(device)}; {count} photos\n\n| part | seconds | the plain way | sooner | |\n" + "| --- " * 5 + "|")
    for part in PARTS:
        report(part, parts[part], plain.get(part))
    report("hashing the weights, and checks", seconds - parts.total())
    report("the whole job", seconds, sum(plain.values()), "the plain way is timed on one photo, and writes no files")
    is_known = samples and device.type in ("cuda", "cpu")
    print(
        f"\nThe device was busy for {statistics.fmean(samples):.0%} of it." if is_known else "\nNo busy share is known."
    )


if __name__ == "__main__":
    main()
