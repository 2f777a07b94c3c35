"""PCA, K-Means and Eq. 4, on features that need not fit in memory."""

import hashlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import check_count
from ..execution.cpu_kernels import CpuKernels
from . import faiss_calls

MAX_IMAGES = 10_000  # the PCA takes time cubic, and memory quadratic, in this
_VALUES_PER_CHUNK = 2**24
_GRAM_BANDS = 12
_SPARE_AXES = 64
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


def cluster(features: Any, k: int, pca_dim: int, seed: int, device: torch.device) -> Clusters:
    """`features` is (m, N, d) tokens, or (m, d) means of unit-length tokens. K-Means runs on `device`."""
    check_settings(len(features), k, pca_dim, seed)
    require_distinct(_count_distinct(features, k), k)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        scores = _principal_scores(features, pca_dim)
        labels = k_means(scores, k, seed, device)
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


def _count_distinct(features: Any, enough: int) -> int:
    digests = set()
    for row in _finite_rows(features):
        digests.add(hashlib.sha256(row.data).digest())
        if len(digests) == enough:
            break
    return len(digests)


def _finite_rows(features: Any) -> Iterator[np.ndarray]:
    for index, row in enumerate(features):
        if not np.isfinite(values := _load(row).numpy()).all():
            raise ValueError(f"The features of guidance image {index} are NaN or infinite; check the encoder.")
        yield values


def _principal_scores(features: Any, pca_dim: int) -> np.ndarray:
    coordinates, rank = _few_coordinates(features, pca_dim + _SPARE_AXES)
    components = max(1, min(pca_dim, rank))  # past the rank FAISS adds junk
    return faiss_calls.call(faiss_calls.principal_scores, coordinates, components)


def _few_coordinates(features: Any, axes: int) -> tuple[np.ndarray, int]:
    """Centred coordinates in a subspace that holds the first `axes` principal components, and the features' rank.

    FAISS would hold several copies of the m x N*d matrix, and takes time cubic in the number of axes it is given.
    """
    if np.prod(features.shape[1:]) <= len(features):
        centred = torch.cat(list(_centred_columns(features)), 1).double()
        variances, directions = torch.linalg.eigh(centred.T @ centred)
        coordinates = centred @ directions[:, -axes:]
    else:
        variances, directions = torch.linalg.eigh(_lower_gram(features), UPLO="L")
        coordinates = directions[:, -axes:] * variances[-axes:].clamp_min(0).sqrt()
    rank = int((variances > _RANK_TOLERANCE * variances[-1]).sum())
    return (coordinates - coordinates.mean(0)).float().contiguous().numpy(), rank


def _lower_gram(features: Any) -> Tensor:
    """The Gram matrix is symmetric, so each band of rows stops at the diagonal."""
    count = len(features)
    gram = torch.zeros(count, count, dtype=torch.float64)
    height = -(-count // _GRAM_BANDS)
    with CpuKernels():
        for columns in _centred_columns(features):
            for top in range(0, count, height):
                end = top + height
                gram[top:end, :end] += F.linear(columns[top:end], columns[:end])
    return gram


def _centred_columns(features: Any) -> Iterator[Tensor]:
    step = max(1, _VALUES_PER_CHUNK // (len(features) * int(np.prod(features.shape[2:]))))
    for start in range(0, features.shape[1], step):
        columns = _load(features[:, start : start + step]).flatten(1)
        if not (mean := columns.mean(0)).isfinite().all():
            deque(_finite_rows(features), maxlen=0)  # raises, and names the image
        yield columns.sub_(mean)


def k_means(scores: np.ndarray, k: int, seed: int, device: torch.device) -> np.ndarray:
    gpu = None if device.type != "cuda" else torch.cuda.current_device() if device.index is None else device.index
    return faiss_calls.call(faiss_calls.cluster_labels, scores, k, seed, gpu)


def _load(part: Any) -> Tensor:
    """A private fp32 copy of a slice of a tensor, array or memmap."""
    if isinstance(part, Tensor):
        return part.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    return torch.from_numpy(np.array(part, order="C")).float()
