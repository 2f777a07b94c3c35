"""Version 1 files hold a fingerprint of the weights' exact values, and later ones of their signs."""

from ..encoders import Encoder
from ..encoders.identity import SIGNS_PREFIX, fingerprint


def in_todays_form(digest: str, encoder: Encoder) -> str:
    """The encoder's own fingerprint if `digest` is an earlier form of it, and otherwise `digest`."""
    if digest.startswith(SIGNS_PREFIX) or digest != fingerprint(encoder.tower.feature_weights()):
        return digest
    return encoder.identity(weights=True).weights or digest
