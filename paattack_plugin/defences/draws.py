"""Seeding and watching the global generators of torch, Python and numpy. A draw is what one seed makes them give."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _generators() -> list[_Generator]:
    of_torch = (torch.default_generator, *torch.cuda.default_generators)  # CUDA has none until it is in use
    generators = [
        _Generator(random.getstate, random.setstate, random.seed),
        _Generator(np.random.get_state, np.random.set_state, np.random.seed),
        *(_Generator(each.get_state, each.set_state, each.manual_seed) for each in of_torch),
    ]
    if torch.backends.mps.is_available():
        generators.append(_Generator(torch.mps.get_rng_state, torch.mps.set_rng_state, torch.mps.manual_seed))
    return generators


@contextmanager
def drawn(seed: int) -> Iterator[None]:
    """Inside, the global generators start from `seed`, which may be of any size. Afterwards they are as before."""
    states = [(generator, generator.get_state()) for generator in _generators()]
    try:
        for index, (generator, _) in enumerate(states):
            # Each keeps 32 bits of a seed, and torch's and numpy's would give the same numbers from the same one.
            generator.seed(int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:4], "little"))
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def uses_randomness(function: Callable[[], object]) -> bool:
    """Whether `function()` draws from a global generator. They are left as they were."""
    with drawn(0):
        before = [(generator, _comparable(generator.get_state())) for generator in _generators()]
        function()
        return any(_comparable(generator.get_state()) != state for generator, state in before)


def _comparable(state: Any) -> list[Any]:
    parts = state if isinstance(state, tuple) else [state]
    return [part.tolist() if hasattr(part, "tolist") else part for part in parts]
