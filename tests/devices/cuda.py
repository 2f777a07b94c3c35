"""A real GPU, with the part of simulated.py's interface that it can have."""

import warnings
from collections import Counter
from contextlib import contextmanager

import torch

DEVICE = torch.device("cuda", 0)


@contextmanager
def counting():
    """CUDA reports an upload from ordinary memory as a wait too."""
    counts = Counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.update(("wait", f"{each.filename}:{each.lineno}") for each in caught if "synchronizing" in str(each.message))
