"""The white-box worst case: each question is attacked until it breaks, or has survived every stage."""

from .attack import WhiteBoxAuto
from .trials import SURVIVED, Outcome, Trial

__all__ = ["SURVIVED", "Outcome", "Trial", "WhiteBoxAuto"]
