"""What prototypes and output folders remember about the encoder that made them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..execution.sharding import gathered

SIGNS_PREFIX = "s-"


@dataclass(frozen=True)
class EncoderIdentity:
    """A field that is None was not looked up, except where noted."""

    architecture: str
    feature_layer: int | None  # None: the output of the final norm
    resolution: tuple[int, ...] | None  # None: it follows the image
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    weights: str | None = None
    activation: str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "EncoderIdentity":
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return cls(**values)

    def differences(self, other: "EncoderIdentity") -> list[str]:
        found = [
            f"{name.replace('_', ' ')} ({getattr(self, name)} against {getattr(other, name)})"
            for name in ("architecture", "feature_layer", "resolution")
            if getattr(self, name) != getattr(other, name)
        ]
        # The tolerance covers constants that were rounded, or stored in half precision.
        if self.mean and self.std and other.mean and other.std:
            ours, theirs = self.mean + self.std, other.mean + other.std
            if not np.allclose(ours, theirs, rtol=0, atol=3e-3):
                found.append(
                    f"normalisation (mean {self.mean}, std {self.std} against mean {other.mean}, std {other.std})"
                )
        if self.activation and other.activation and self.activation != other.activation:
            found.append(f"activation ({self.activation} against {other.activation})")
        if self.weights and other.weights and self.weights != other.weights:
            found.append(f"weights (fingerprint {self.weights[:12]} against {other.weights[:12]})")
        return found


def weights_fingerprint(weights: Iterable[Tensor]) -> str:
    """Of the weights' signs: all that stays the same in every dtype, and any training flips thousands."""
    signs = (weight.signbit() if weight.is_floating_point() else weight for weight in map(gathered, weights))
    digests = (hashlib.sha256(each.cpu().contiguous().numpy().data).digest() for each in signs)
    return SIGNS_PREFIX + hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def fingerprint(weights: Iterable[Tensor]) -> str:
    """Depends on the values alone: not on device, nor on names and order, which libraries change."""
    digests = (
        hashlib.sha256(gathered(weight).to("cpu", torch.float32).contiguous().numpy().data).digest()
        for weight in weights
    )
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
