"""`paattack attack` on folders: its heap as the folder grows, and the share of reading and writing (Linux)."""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import torch
from common import VIT_S, hardware, peak_heap_gb, timed

from paattack_plugin import PAAttack, load_model
from paattack_plugin.images import find_images
from paattack_plugin.runs.attack_run import attack_files


def heap(photos: Path, count: int, model: str) -> None:
    """One step is enough: every step takes the same memory."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "photos")
        folder.mkdir()
        for index, name in zip(range(count), cycle(find_images(photos))):
            (folder / f"{index}{Path(name).suffix}").symlink_to((photos / name).resolve())
        command = [
            "attack",
            str(folder),
            "--model",
            model,
            "--attack",
            "veattack",
            "--steps",
            "1",
            "--out",
            f"{scratch}/out",
        ]
        with subprocess.Popen([sys.executable, "-m", "paattack_plugin", *command]) as process:
            peak = peak_heap_gb(process.pid, lambda: process.poll() is None)
        if process.returncode:
            raise SystemExit("The attack failed.")
    print(f"{count} images: {peak:.2f} GB of heap", flush=True)


def overhead(photos: Path, prototypes: Path) -> None:
    attack = PAAttack.fast(load_model(VIT_S), prototypes, seed=0)
    names = find_images(photos)[:8]
    with tempfile.TemporaryDirectory() as out:
        _, total = timed(lambda: attack_files(attack, {name: photos / name for name in names}, Path(out)))
        attacking = sum(json.loads(row)["seconds"] for row in Path(out, "manifest.jsonl").read_text().splitlines())
    print(f"pa-fast on {len(names)} photos: {total:.1f} s, of which {1 - attacking / total:.1%} is not the attack")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("prototypes", type=Path, help=f"built for {VIT_S}")
    parser.add_argument("--heap-model", default="timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    arguments = parser.parse_args()
    print(hardware(torch.device("cpu")))
    overhead(arguments.photos, arguments.prototypes)
    for count in (100, 1000):
        heap(arguments.photos, count, arguments.heap_model)
