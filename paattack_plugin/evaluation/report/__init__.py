"""Scoring what the store holds, and writing it down. No model runs, and torch is not imported."""

from .outputs import rescore, write_outputs
from .sections import Results
from .table import format_tables

__all__ = ["Results", "format_tables", "rescore", "write_outputs"]
