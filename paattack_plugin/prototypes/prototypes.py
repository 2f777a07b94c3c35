import json
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..checks import check_count
from ..encoders import Encoder, EncoderIdentity
from ..files import StrPath, errors_naming
from ..images import as_viewed, content_hash
from ..migrations.fingerprints import in_todays_form
from . import storage
from .clustering import check_settings, cluster, require_distinct
from .guidance import Encoded, encode, named_images
from .signatures import KnownPictures
from .synthetic import DeadLeaves

_Description = tuple[str, str | None, str | None]  # an image's name, content hash and signature


@dataclass(frozen=True)
class GuidanceImage:
    name: str
    content_hash: str | None
    cluster: int
    distance: float
    signature: str | None = None  # version 1 files have none


@dataclass(frozen=True, eq=False, repr=False)
class Prototypes:
    """The K targets of PA-Attack for one encoder: (K, N, d) tokens, or (K, d) when pooled."""

    tokens: Tensor
    encoder: EncoderIdentity | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    guidance: tuple[GuidanceImage, ...] = ()

    def __post_init__(self) -> None:
        tokens = self.tokens
        if not isinstance(tokens, Tensor) or not tokens.is_floating_point():
            kind = getattr(tokens, "dtype", type(tokens).__name__)
            raise TypeError(f"prototypes must be a Prototypes, a path or a float tensor, not {kind}.")
        if tokens.ndim not in (2, 3) or tokens.numel() == 0:
            raise ValueError(f"Prototypes must have the shape (K, N, d) or (K, d), not {tuple(tokens.shape)}.")
        if not (tokens.isfinite().all() and tokens.flatten(1).any(1).all()):
            raise ValueError("A prototype is NaN, infinite or all zero; rebuild with Prototypes.build.")
        object.__setattr__(self, "tokens", tokens.detach().to("cpu", torch.float32))

    def __repr__(self) -> str:
        return f"Prototypes(shape={tuple(self.tokens.shape)})"

    @classmethod
    def build(
        cls,
        model: nn.Module | Encoder,
        images: Any,
        k: int = 20,
        pca_dim: int = 1024,
        max_images: int = 3000,
        seed: int = 0,
        *,
        precision: str = "auto",
        batch_size: int | None = None,
        progress: bool = False,
    ) -> "Prototypes":
        """`images`: a folder, paths, a [0, 1] tensor, a Dataset or a DataLoader. Labels are ignored.

        Of more than `max_images`, a seeded sample is used. A stream is read to its end for that, or to
        100 times `max_images`.
        """
        named, count = named_images(images, check_count("max_images", max_images), seed)
        check_settings(max_images if count is None else count, k, pca_dim, seed)
        if batch_size is not None:
            check_count("batch_size", batch_size)
        encoder = Encoder.of(model).current()
        identity = encoder.identity(weights=True)
        with (
            tqdm(total=count, desc="guidance", unit="image", disable=not progress) as bar,
            encoder.session(precision, batch_size=batch_size) as session,
        ):
            encoded = encode(session, named, bar.update)
            return cls.from_encoded(encoded, identity, k, pca_dim, max_images, seed, encoder.device)

    @classmethod
    def synthetic(
        cls, model: nn.Module | Encoder, k: int = 20, count: int = 200, seed: int = 0, **options: Any
    ) -> "Prototypes":
        """From `count` generated images, for users who have no guidance set. Options are as for `build`."""
        encoder = Encoder.of(model)
        images = DeadLeaves(encoder.tower.size or (448, 448), check_count("count", count), seed)
        built = cls.build(encoder, images, k, max_images=count, seed=seed, **options)
        return replace(built, settings={**built.settings, "synthetic": True})

    @classmethod
    def from_features(
        cls, tokens: Any, k: int = 20, pca_dim: int = 1024, seed: int = 0, *, device: torch.device | str | None = None
    ) -> "Prototypes":
        """`tokens`: an (m, N, d) tensor, array or memmap, which is read a piece at a time.

        K-Means runs on `device`; by default on the current GPU, if there is one.
        """
        if len(shape := tuple(getattr(tokens, "shape", ()))) != 3 or 0 in shape[1:]:
            raise ValueError(f"Features must be an (m, N, d) tensor, array or memmap; got the shape {shape}.")
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return cls._clustered(tokens, [(f"#{i}", None, None) for i in range(len(tokens))], k, pca_dim, seed, device)

    @classmethod
    def from_encoded(
        cls,
        encoded: Iterable[Encoded],
        identity: EncoderIdentity,
        k: int,
        pca_dim: int,
        max_images: int,
        seed: int,
        device: torch.device,
    ) -> "Prototypes":
        """Spool a stream of features to a file with no name, which not even a killed process leaves behind."""
        images: list[_Description] = []
        with errors_naming(tempfile.gettempdir()), tempfile.TemporaryFile() as spool:
            for image in encoded:
                spool.write(image.features.tobytes())
                images.append((image.name, image.content_hash, image.signature))
            require_distinct(len({digest for _, digest, _ in images}), k)
            spool.flush()
            features = np.memmap(spool, np.float32, "r", shape=(len(images), *image.features.shape))
            built = cls._clustered(features, images, k, pca_dim, seed, device)
        return replace(built, encoder=identity, settings={**built.settings, "max_images": max_images})

    @classmethod
    def _clustered(
        cls, features: Any, images: list[_Description], k: int, pca_dim: int, seed: int, device: torch.device
    ) -> "Prototypes":
        found = cluster(features, k, pca_dim, seed, device)
        members = zip(images, found.labels.tolist(), found.distances.tolist(), strict=True)
        guidance = tuple(
            GuidanceImage(name, digest, label, distance, look) for (name, digest, look), label, distance in members
        )
        settings = {"k": int(k), "pca_dim": int(pca_dim), "components": found.components, "seed": int(seed)}
        return cls(found.prototypes, None, settings, guidance)

    @classmethod
    def of(cls, prototypes: "Prototypes | StrPath | Tensor") -> "Prototypes":
        if isinstance(prototypes, Prototypes):
            return prototypes
        return cls.load(prototypes) if isinstance(prototypes, str | PathLike) else cls(prototypes)

    def save(self, path: StrPath) -> None:
        fields = {
            "encoder": self.encoder and asdict(self.encoder),
            "settings": self.settings,
            "guidance": [asdict(image) for image in self.guidance],
        }
        storage.write(Path(path), self.tokens, fields)

    @classmethod
    def load(cls, path: StrPath) -> "Prototypes":
        """A file written by `save`, or a `.pt` file that holds one bare tensor."""
        tokens, metadata = storage.read(Path(path))
        if not metadata:
            return cls(tokens)
        try:
            encoder, settings, guidance = (json.loads(metadata[key]) for key in ("encoder", "settings", "guidance"))
            identity = encoder and EncoderIdentity.from_json(encoder)
            return cls(tokens, identity, settings, tuple(GuidanceImage(**image) for image in guidance))
        except (KeyError, TypeError, ValueError) as error:
            raise storage.damaged(Path(path), f"bad metadata: {error}") from error

    @property
    def checksum(self) -> str:
        return storage.checksum(self.tokens)

    def recognises(self, image: Image.Image) -> bool:
        """Whether `image` is a guidance image, or a resized or recompressed copy of one.

        Of a version 1 file's guidance images, only the exact pixels are known.
        """
        if not self.guidance:
            return False
        hashes, pictures = self._known
        image = as_viewed(image)
        return image in pictures or content_hash(image) in hashes

    @cached_property
    def _known(self) -> tuple[set[str | None], KnownPictures]:
        signatures = (image.signature for image in self.guidance if image.signature)
        return {image.content_hash for image in self.guidance}, KnownPictures(signatures)

    def check_fits(self, encoder: Encoder, *, normalization: bool = True, weights: bool = False) -> None:
        """Other weights are allowed unless asked about, since adversarial training changes them."""
        if differences := self.differences(encoder, normalization=normalization, weights=weights):
            raise ValueError(
                f"The prototypes were built for another encoder: they differ from it in {'; '.join(differences)}. "
                "Rebuild them for this one with Prototypes.build or `paattack prototypes`."
            )
        is_bare = self.encoder is None and not self.guidance
        if is_bare and encoder.tower.is_openai_style_clip and encoder.feature_layer is None:
            raise ValueError(
                "A bare tensor does not say which tokens it was built from. The authors' are those before CLIP's "
                "final norm, and this encoder is read after it. Use Encoder(model, feature_layer=-1) or "
                "--feature-layer -1; or build prototypes with Prototypes.build."
            )

    def differences(self, encoder: Encoder, *, normalization: bool = True, weights: bool = False) -> list[str]:
        """Between the encoder that they were built for and this one."""
        differences = []
        if self.encoder is not None:
            stored = self.encoder
            if weights and stored.weights:
                stored = replace(stored, weights=in_todays_form(stored.weights, encoder))
            differences = stored.differences(encoder.identity(normalization=normalization, weights=weights))
        tower, shape = encoder.tower, tuple(self.tokens.shape[1:])
        expected: tuple[int, ...] = (tower.width or shape[-1],)
        if len(shape) == 2 and tower.size is not None:
            rows, columns = tower.grid(tower.size)
            expected = (rows * columns, *expected)
        if shape != expected:
            differences.append(f"shape ({shape} against {expected})")
        return differences
