"""The only user of FAISS. It imports neither torch nor this package, so that it can also run as a script."""

import io
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# On macOS, pip's FAISS and torch each bring an OpenMP runtime, and a process that starts both aborts.
NEEDS_OWN_PROCESS = sys.platform == "darwin"
_GPU_SCRATCH = 2**26  # bytes; it would reserve up to 1.5 GiB


def call(function: Callable[..., np.ndarray], rows: np.ndarray, *numbers: int | None) -> np.ndarray:
    """One of the functions below."""
    if not NEEDS_OWN_PROCESS:
        return function(rows, *numbers)
    command = [sys.executable, __file__, function.__name__, json.dumps(numbers, default=int)]
    done = subprocess.run(command, input=_as_bytes(rows), capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"FAISS failed in its own process: {done.stderr.decode(errors='replace')}")
    return np.load(io.BytesIO(done.stdout))


def principal_scores(rows: np.ndarray, components: int) -> np.ndarray:
    import faiss  # late: it loads its own CUDA libraries

    pca = faiss.PCAMatrix(rows.shape[1], components)
    pca.max_points_per_d = len(rows)  # or it subsamples
    pca.train(rows)
    return pca.apply(rows)


def cluster_labels(rows: np.ndarray, k: int, seed: int, gpu: int | None) -> np.ndarray:
    import faiss

    index: Any = faiss.IndexFlatL2(rows.shape[1])
    if gpu is not None and faiss.get_num_gpus():  # faiss.Kmeans would take every GPU
        resources = faiss.StandardGpuResources()
        resources.setTempMemory(_GPU_SCRATCH)
        index = faiss.index_cpu_to_gpu(resources, gpu, index)
    # FAISS's defaults subsample, and start from random points, which leaves much higher inertia.
    kmeans = faiss.Clustering(rows.shape[1], k)
    kmeans.niter, kmeans.nredo, kmeans.seed = 100, 10, seed % 2**30
    kmeans.init_method = faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS
    kmeans.min_points_per_centroid, kmeans.max_points_per_centroid = 1, len(rows)
    kmeans.train(rows, index)  # leaves the best run's centres in the index
    return index.search(rows, 1)[1][:, 0]


def _as_bytes(array: np.ndarray) -> bytes:
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


if __name__ == "__main__":
    _function = {each.__name__: each for each in (principal_scores, cluster_labels)}[sys.argv[1]]
    _rows = np.load(io.BytesIO(sys.stdin.buffer.read()))
    sys.stdout.buffer.write(_as_bytes(_function(_rows, *json.loads(sys.argv[2]))))  # type: ignore[operator]
