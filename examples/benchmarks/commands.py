"""Whole jobs, from Python and from the command line."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import BLIP, GUIDANCE, PROTOTYPES, VIT_S, Bench, report, timed
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from steps import plain_step, vit_tokens

from paattack_plugin import Prototypes, load_model, load_processor, read_image
from paattack_plugin.evaluation import Pope, TransformersVictim, evaluate, rescore
from paattack_plugin.images import find_images, open_image

ATTACKED, EVALUATED = 8, 3
_REPORTING_MEMORY = """
import atexit, pathlib, runpy
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
runpy.run_module("paattack_plugin", run_name="__main__")
"""


def paattack(*arguments: object, status: int = 0) -> tuple[float, int]:
    """The seconds, and the peak bytes of memory (on Linux)."""
    command = [sys.executable, "-c", _REPORTING_MEMORY, *map(str, arguments)]
    ended, seconds = timed(lambda: subprocess.run(command, capture_output=True, text=True))
    if ended.returncode != status:
        raise SystemExit(ended.stderr)
    return seconds, 1024 * int(ended.stdout.split("VmHWM:")[1].split()[0])


def linked(bench: Bench, count: int) -> Path:
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    for path in bench.paths(count):
        (folder / path.name).symlink_to(path.resolve())
    return folder


def start_up(bench: Bench) -> None:
    _, plain = timed(lambda: subprocess.run([sys.executable, "-c", "import torchattacks"], check=True))
    report("`paattack --help`", paattack("--help")[0], plain, "against importing torchattacks")
    report("an error in the flags", paattack("attack", ".", "--eps", "4", status=2)[0], plain)


def prototypes(bench: Bench) -> None:
    vit = load_model(VIT_S, bench.device)
    paths = [bench.guidance / name for name in find_images(bench.guidance)[:GUIDANCE]]

    @torch.no_grad()
    def plainly() -> None:
        features = torch.stack([vit_tokens(vit, read_image(path).to(bench.device)).flatten() for path in paths])
        KMeans(20, n_init=10).fit(PCA().fit_transform(features.cpu().numpy()))

    _, plain = timed(plainly)
    report(f"`Prototypes.build`, {GUIDANCE} photos", timed(lambda: Prototypes.build(vit, paths))[1], plain)
    flags = ["--model", VIT_S, "--device", bench.device, "--max-images", GUIDANCE, "--out", bench.scratch / PROTOTYPES]
    report("`paattack prototypes`, the same", paattack("prototypes", bench.guidance, *flags)[0], plain, "with start-up")


def clustering(bench: Bench) -> None:
    shape = (3000, 256, 1024)
    with tempfile.TemporaryFile() as file:
        for _ in range(shape[0]):
            file.write(torch.randn(shape[1:]).numpy().tobytes())
        file.flush()
        _, seconds = timed(lambda: Prototypes.from_features(np.memmap(file, np.float32, "r", shape=shape)))
    report("prototypes from 3000 x 256 x 1024 features", seconds)


def attack(bench: Bench) -> None:
    vit, out = load_model(VIT_S, bench.device), bench.scratch / "attacked"
    images = (read_image(path).to(bench.device) for path in bench.paths(ATTACKED))
    plain = 24 * sum(plain_step(partial(vit_tokens, vit), image, 1) for image in images)
    flags = ["--model", VIT_S, "--device", bench.device, "--prototypes", bench.prototypes, "--attack", "pa-fast"]
    command = ["attack", linked(bench, ATTACKED), *flags, "--out", out]
    seconds, _ = paattack(*command)
    report(f"`paattack attack`, pa-fast, {ATTACKED} photos", seconds, plain, f"{attacking(out):.3g} s of it attacking")
    report("resuming it when finished", paattack(*command)[0])


def attacking(out: Path) -> float:
    rows = (line for path in out.rglob("manifest.jsonl") for line in path.read_text().splitlines())
    return sum(json.loads(row)["seconds"] for row in rows)


def memory(bench: Bench) -> None:
    peaks = {}
    for size in ((640, 480), (6000, 4000)):
        folder = Path(tempfile.mkdtemp(dir=bench.scratch))
        open_image(bench.paths(1)[0]).resize(size).save(folder / "photo.jpg")
        flags = ["--model", VIT_S, "--device", "cpu", "--attack", "veattack-fast", "--steps", 3]
        seconds, peaks[size[0] * size[1]] = paattack("attack", folder, *flags, "--out", folder / "out")
    (small, least), (large, most) = peaks.items()
    note = f"{most / 1e9:.1f} GB; {(most - least) / (large - small):.0f} bytes a pixel"
    report("`paattack attack`, 3 steps on a 24 MP photo", seconds, note=note)


def evaluation(bench: Bench) -> None:
    model, folder, out = load_model(BLIP, bench.device), linked(bench, EVALUATED), bench.scratch / "evaluated"
    processor, task = load_processor(model), Pope(bench.pope)
    asked = task.match(find_images(folder))
    pairs = [(open_image(folder / name), question) for name, questions in asked.items() for question in questions]

    def plainly() -> None:
        for image, question in pairs:
            model.generate(**processor(image, question.bare, return_tensors="pt").to(bench.device), max_new_tokens=10)

    answering = partial(TransformersVictim(model).answer, *map(list, zip(*pairs, strict=True)), 10)
    report(f"BLIP-VQA answering {len(pairs)} questions", timed(answering)[1], timed(plainly)[1])
    run = partial(evaluate, folder, model, [task], attacks=["veattack-fast"], steps=4, out=out)
    seconds = timed(run)[1]
    report(f"`evaluate`, {EVALUATED} photos, 4 steps", seconds, note=f"{attacking(out):.3g} s of it attacking")
    report("scoring it, with the report", timed(partial(rescore, out))[1])
    report("resuming it when finished", timed(run)[1])
    flags = ["--model", BLIP, "--device", bench.device, "--pope", bench.pope, "--attack", "veattack-fast", "--steps", 4]
    command = ["evaluate", folder, *flags, "--out", bench.scratch / "from the command line"]
    report("`paattack evaluate`, the same", paattack(*command)[0], note="with start-up")
    report("resuming it when finished", paattack(*command)[0])
