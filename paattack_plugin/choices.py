"""Moved to options.py. Delete this file once nothing imports it."""

from .options import *  # noqa: F403
from .options import OPTIONS

TOKEN_WEIGHTS, SELECTIONS = (OPTIONS[name].form["choices"] for name in ("token_weights", "selection"))
