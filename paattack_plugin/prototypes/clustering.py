"""PCA, K-Means and Eq. 4, on features that need not fit in memory. The only user of FAISS."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import check_count

MAX_IMAGES = 10_000  # the PCA takes time cubic, and memory quadratic, in this
_VALUES_PER_CHUNK = 2**24
_RANK_TOLERANCE = 1e-6  # of the largest variance; fp32 products leave noise below it


@dataclass(frozen=True)
class Clusters:
    prototypes: Tensor
    labels: np.ndarray
    distances: np.ndarray  # to the cluster's centre, among the principal components
    components: int


def check_settings(images: int, k: int, pca_dim: int, seed: int) -> None:
    check_count("pca_dim", pca_dim)
    check_count("seed", seed, minimum=0)
    if images > MAX_IMAGES:
        raise ValueError(f"{images} guidance images are over the limit of {MAX_IMAGES}; the paper uses 3000.")
    require_distinct(images, check_count("k", k))


def require_distinct(images: int, k: int) -> None:
    if images < k:
        raise ValueError(
            f"k={k} prototypes need at least {k} distinct guidance images, but there are {images}. "
            "Add images or lower k."
        )


def cluster(features: Any, k: int, pca_dim: int, seed: int) -> Clusters:
    """`features` is (m, N, d) tokens, or (m, d) means of unit-length tokens."""
    check_settings(len(features), k, pca_dim, seed)
    require_distinct(_count_distinct(features), k)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        scores = _principal_scores(features, pca_dim)
        labels = _k_means(scores, k, seed)
        require_distinct(len(np.unique(labels)), k)
        centres = np.stack([scores[labels == label].mean(0) for label in range(k)])
        distances = np.linalg.norm(scores - centres[labels], axis=1)
        return Clusters(_cluster_means(features, labels, k), labels, distances, scores.shape[1])


def _cluster_means(features: Any, labels: np.ndarray, k: int) -> Tensor:
    """Eq. 4, over unit-length tokens."""
    sums = torch.zeros(k, *features.shape[1:])
    for row, label in zip(features, labels, strict=True):
        tokens = _load(row)
        sums[label] += F.normalize(tokens, dim=-1) if tokens.ndim == 2 else tokens
    return sums / torch.from_numpy(np.bincount(labels)).view(k, *[1] * (sums.ndim - 1))


def _count_distinct(features: Any) -> int:
    digests = set()
    for index, row in enumerate(features):
        values = _load(row).numpy()
        if not np.isfinite(values).all():
            raise ValueError(f"The features of guidance image {index} are NaN or infinite; check the encoder.")
        digests.add(hashlib.sha256(values.data).digest())
    return len(digests)


def _principal_scores(features: Any, pca_dim: int) -> np.ndarray:
    import faiss  # late: it loads its own CUDA libraries

    coordinates, rank = _lossless_coordinates(features)
    pca = faiss.PCAMatrix(coordinates.shape[1], max(1, min(pca_dim, rank)))  # past the rank it adds junk
    pca.max_points_per_d = MAX_IMAGES
    pca.train(coordinates)
    return pca.apply(coordinates)


def _lossless_coordinates(features: Any) -> tuple[np.ndarray, int]:
    """At most m centred coordinates an image, with the features' distances, and the features' rank.

    FAISS would hold several copies of the m x N*d matrix; the Gram matrix's Cholesky factor is m x m.
    """
    count = len(features)
    if np.prod(features.shape[1:]) <= count:
        coordinates = torch.cat(list(_centred_columns(features)), 1).double()
        variances = torch.linalg.eigvalsh(coordinates.T @ coordinates)
    else:
        gram = torch.zeros(count, count, dtype=torch.float64)
        for columns in _centred_columns(features):
            gram += columns @ columns.T
        variances = torch.linalg.eigvalsh(gram)
        # Centring makes it singular, so lift the diagonal just past the rounding noise.
        gram.diagonal().add_(2 * variances[0].abs() + 1e-12 * variances[-1] + 1e-30)
        coordinates = torch.linalg.cholesky(gram)
    rank = int((variances > _RANK_TOLERANCE * variances[-1]).sum())
    return (coordinates - coordinates.mean(0)).float().contiguous().numpy(), rank


def _centred_columns(features: Any) -> Iterator[Tensor]:
    step = max(1, _VALUES_PER_CHUNK // (len(features) * int(np.prod(features.shape[2:]))))
    for start in range(0, features.shape[1], step):
        columns = _load(features[:, start : start + step]).flatten(1)
        yield columns.sub_(columns.mean(0))


def _k_means(scores: np.ndarray, k: int, seed: int) -> np.ndarray:
    import faiss

    # FAISS's defaults subsample, and start from random points, which leaves much higher inertia.
    kmeans = faiss.Kmeans(
        scores.shape[1],
        k,
        niter=100,
        nredo=10,
        seed=seed % 2**30,
        init_method=faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS,
        min_points_per_centroid=1,
        max_points_per_centroid=len(scores),
        gpu=1 if torch.cuda.is_available() and faiss.get_num_gpus() else False,
    )
    kmeans.train(scores)
    return kmeans.assign(scores)[1]


def _load(part: Any) -> Tensor:
    """A private fp32 copy of a slice of a tensor, array or memmap."""
    if isinstance(part, Tensor):
        return part.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    return torch.from_numpy(np.array(part, order="C")).float()
