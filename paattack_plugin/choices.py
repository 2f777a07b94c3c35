"""Moved to options.py. Delete this file once nothing imports it."""

from .options import ATTACK_NAMES, STANDARD, expand

__all__ = ["ATTACK_NAMES", "STANDARD", "expand"]
