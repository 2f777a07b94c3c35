"""Where a step's time goes, by operation."""

import argparse

import torch
from common import VIT_S, hardware, timed

from paattack_plugin import Encoder, VEAttack, load_model

STEPS = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=VIT_S)
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="default: the encoder's")
    arguments = parser.parse_args()
    encoder = Encoder(load_model(arguments.model))
    image = torch.rand(3, *(arguments.size or encoder.tower.size or (448, 448)))
    x = torch.rand(encoder.batch_size(image), *image.shape)
    VEAttack.fast(encoder, steps=1)(x)
    with torch.profiler.profile(with_flops=True) as profile:
        _, seconds = timed(lambda: VEAttack.fast(encoder, steps=STEPS)(x))
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)
    total = sum(event.self_cpu_time_total for event in events)
    print(hardware(encoder.device), f"\n{len(x)} images, {STEPS} steps and the clean pass: {seconds:.2f} s")
    for event in events[:10]:
        rate = f"{event.flops / event.self_cpu_time_total / 1e3:.0f} GFLOP/s" if "mm" in event.key else ""
        print(f"{event.self_cpu_time_total / total:6.1%}  {event.key}  {rate}")
    square = torch.rand(3072, 3072)
    best = min(timed(lambda: square @ square)[1] for _ in range(3))
    print(f"One large fp32 product: {2 * 3072**3 / best / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
