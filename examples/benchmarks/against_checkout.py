"""Times this checkout against another, such as an earlier release, one after the other on the CPU.

Each runs in a process of its own. Process time adds up all threads; neither time includes imports or loading.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

VIT_TI = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
_REPEATS = 3  # of the short timings, whose best counts


def seconds_of(work: Callable[[], object], repeats: int = 1) -> list[float]:
    """Process time and wall time."""
    timings = []
    for _ in range(repeats):
        started = time.process_time(), time.perf_counter()
        work()
        timings.append((time.process_time() - started[0], time.perf_counter() - started[1]))
    return [min(column) for column in zip(*timings, strict=True)]


def evaluating(arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Each photo is labelled with the model's own class for it."""
    import torch

    from paattack_plugin import Encoder, Prototypes, load_model, read_image
    from paattack_plugin.evaluation import Classes, evaluate
    from paattack_plugin.images import find_images

    model, names = load_model(VIT_TI), find_images(arguments.photos)[: arguments.count]
    if len(names) < arguments.count:
        raise SystemExit(f"{arguments.photos} has only {len(names)} photos; lower --count.")
    with torch.no_grad():
        labels = [int(Encoder(model).logits(read_image(arguments.photos / name)[None]).argmax()) for name in names]
    task = Classes([{"image": name, "label": label} for name, label in zip(names, labels, strict=True)])
    options = {"attacks": ["standard"], "prototypes": Prototypes.synthetic(model, k=4, count=8)}
    options |= {"steps": arguments.steps} if arguments.steps else {}
    with tempfile.TemporaryDirectory() as out:

        def run() -> None:
            evaluate(arguments.photos, model, [task], out=out, **options)

        return {
            f"`evaluate` on ViT-Ti, {len(names)} photos, `standard`": seconds_of(run),
            "the same call, once it has finished": seconds_of(run, _REPEATS),
        }


def answering(arguments: argparse.Namespace) -> dict[str, list[float]]:
    import llava_job
    import torch

    from paattack_plugin.evaluation import TransformersVictim
    from paattack_plugin.images import find_images, open_image

    model, processor = llava_job.make_llava(llava_job.SHAPES["small"], torch.device("cpu"))
    victim, names = TransformersVictim(model, processor), find_images(arguments.photos)[: arguments.answered]
    tokens = llava_job.ShortVqa.max_new_tokens
    asked = [(open_image(arguments.photos / name), llava_job.questions(name)) for name in names]
    answers: list[list[str]] = []

    def run() -> None:
        answers[:] = [victim([image] * len(prompts), prompts, tokens) for image, prompts in asked]

    seconds = seconds_of(run, _REPEATS)
    if answers[0] != [llava_job.plain_answer(model, processor, asked[0][0], each, tokens) for each in asked[0][1]]:
        raise SystemExit("The answers are not the model's own.")
    return {f"a small LLaVA, six questions on each of {len(names)} photos": seconds}


PARTS = {"evaluate": evaluating, "answers": answering}


def timings_in(checkout: Path) -> dict[str, Any]:
    if not (checkout / "paattack_plugin").is_dir():
        raise SystemExit(f"{checkout} is no checkout of this project.")
    command, environment = [sys.executable, *sys.argv, "--here"], {**os.environ, "PYTHONPATH": str(checkout.resolve())}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("photos", type=Path, help="real photos of mixed sizes")
    parser.add_argument("--count", type=int, default=200, help="photos to evaluate (default: 200)")
    parser.add_argument("--answered", type=int, default=8, help="photos that LLaVA is asked about (default: 8)")
    parser.add_argument("--steps", type=int, help="default: each attack's own")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps({work: each for part in arguments.only for work, each in PARTS[part](arguments).items()}))
        return
    theirs, ours = timings_in(arguments.other), timings_in(Path(__file__).parents[2])
    print(
        "| work | process seconds | the other's | sooner | wall seconds | the other's | sooner |\n" + "| --- " * 7 + "|"
    )
    for work, own in ours.items():
        pairs = zip(own, theirs[work], strict=True)
        print(f"| {work} |", *(f"{here:.3g} | {there:.3g} | {there / here:.2f}x |" for here, there in pairs))


if __name__ == "__main__":
    main()
