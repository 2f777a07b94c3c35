"""What a deployed model does to a photo before its own preprocessing. It knows no model."""

from .defence import Defence, DefenceSpec
from .draws import drawn, uses_randomness

__all__ = ["Defence", "DefenceSpec", "drawn", "uses_randomness"]
