"""Times every attack and command against the plain way, in one run, and prints the table of docs/performance.md."""

import argparse
import tempfile
from pathlib import Path

import commands
import steps
import strength
import torch
from common import Bench, hardware, timed

SECTIONS = {
    "prototypes": commands.prototypes,
    "sizes": steps.sizes,
    "attacks": steps.attacks,
    "models": steps.models,
    "centroids": steps.centroids,
    "objective": strength.objective_on_vit,
    "damage": strength.damage_to_blip,
    "start-up": commands.start_up,
    "attack": commands.attack,
    "evaluate": commands.evaluation,
    "memory": commands.memory,
    "clustering": commands.clustering,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="8 or more, of about 640 x 480")
    parser.add_argument("guidance", type=Path, help="200 or more other photos")
    parser.add_argument("pope", type=Path, help="POPE questions on the photos")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    print(hardware(arguments.device), "\n\n| work | seconds | the plain way | sooner | |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.photos, arguments.guidance, arguments.pope, Path(scratch), arguments.device)
        _, seconds = timed(lambda: [SECTIONS[name](bench) for name in arguments.only])
    print(f"\n{seconds / 60:.1f} minutes in all")


if __name__ == "__main__":
    main()
