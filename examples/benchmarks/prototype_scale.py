"""Time and heap of Prototypes.from_features on random features, and its inertia on real ones (Linux)."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from common import VIT_S, first_photos, hardware, peak_heap_gb, timed

from paattack_plugin import Encoder, Prototypes, load_model


def at_scale(images: int, tokens: int, width: int) -> None:
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(1) as pool:
        for _ in range(images):
            file.write(torch.randn(tokens, width).numpy().tobytes())
        file.flush()
        features = np.memmap(file, np.float32, "r", shape=(images, tokens, width))
        job = pool.submit(timed, lambda: Prototypes.from_features(features))
        heap = peak_heap_gb(os.getpid(), lambda: not job.done())
        print(f"{images} x {tokens} x {width}: {job.result()[1]:.0f} s, {heap:.2f} GB of heap in the whole process")


def inertia(folder: Path, count: int) -> None:
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    encoder = Encoder(load_model(VIT_S))
    with torch.no_grad():
        tokens = torch.cat([encoder.tokens(batch) for batch in first_photos(folder, count, encoder).split(8)])
    built = Prototypes.from_features(tokens)
    scores = PCA(built.settings["components"], svd_solver="full").fit_transform(tokens.flatten(1).numpy())
    theirs = KMeans(20, n_init=10, random_state=0).fit(scores).inertia_
    ours = sum(image.distance**2 for image in built.guidance)
    print(f"Inertia on {len(tokens)} photos: {ours / theirs:.4f} times scikit-learn's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="*", default=[256, 576], help="ViT-L/14 at 224 and 336 px")
    parser.add_argument("--photos", type=Path, help="also compare the inertia, on 500 of these")
    arguments = parser.parse_args()
    print(hardware(torch.device("cpu")))
    for count in arguments.tokens:
        at_scale(3000, count, 1024)
    if arguments.photos:
        inertia(arguments.photos, 500)
