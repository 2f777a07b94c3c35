"""Learning what a user's function does, by trying it on fixed probe images."""

import json
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..execution.precision import is_out_of_memory
from ..files import sha256
from .draws import drawn

BatchFunction = Callable[[Tensor], Tensor]

PROBE_SIDES = (224, 256, 336, 384, 448, 512, 32, 64)  # a function may work at its model's size alone
_STEP = 4 / 255
_LEAST_EXPLAINED = 0.01  # of the change over that step. A true gradient explains about all, and a rounded one none
_SQUARE = 4  # pixels
_LEAST_IN_PLACE = 0.1  # of a change. Rounding keeps about all, a mild blur a third, and a mirror or a crop none
_DRAWS = 8  # a random function may do nothing under some


def probe_image(side: int) -> Tensor:
    """A (1, 3, side, side) 8-bit image with coloured areas, black, white, and grain that grows toward one side."""
    with drawn(0):
        areas = F.interpolate(torch.randint(-64, 320, (1, 3, 7, 7), device="cpu").float(), side)
        grain = torch.randint(-64, 65, areas.shape, device="cpu") * torch.arange(side, device="cpu") // side
    return (areas + grain).clamp(0, 255) / 255


def under_draws(function: BatchFunction, probe: Tensor, is_random: bool) -> Tensor:
    results = []
    for seed in range(_DRAWS if is_random else 1):
        with drawn(seed), torch.no_grad():
            results.append(function(probe))
    return torch.cat(results)


def has_gradient(function: BatchFunction, probe: Tensor, is_random: bool) -> bool:
    """Whether its gradient explains how its value changes. Not being zero is too little: a function that rounds
    between the photo's extremes has a gradient at two pixels."""
    with drawn(0):
        step = (torch.randint(2, probe.shape, device="cpu") * 2 - 1).to(probe) * _STEP
    low, high = (probe - step).clamp(0, 1), (probe + step).clamp(0, 1)
    changes = under_draws(function, high, is_random) - under_draws(function, low, is_random)
    for seed, change in enumerate(changes.split(1)):
        photo = probe.clone().requires_grad_()
        try:
            with drawn(seed), torch.enable_grad():
                (gradient,) = torch.autograd.grad(function(photo), photo, change)
        except (RuntimeError, TypeError) as error:  # it calls numpy, detaches, or has no backward pass
            if is_out_of_memory(error):
                raise
            return False
        explained, whole = (gradient * (high - low)).sum(), change.square().sum()
        if not explained >= _LEAST_EXPLAINED * whole:
            return False
    return bool(changes.any())


def keeps_pixels_in_place(function: BatchFunction, probe: Tensor, is_random: bool) -> bool:
    """Whether a change to small squares shows in those same squares, as the identity's gradient assumes."""
    with drawn(0):
        signs = torch.randint(2, (1, 1, probe.shape[2] // _SQUARE, probe.shape[3] // _SQUARE), device="cpu") * 2 - 1
    step = F.interpolate(signs.float(), probe.shape[2:]).to(probe) * 2 * _STEP
    low, high = (probe - step).clamp(0, 1), (probe + step).clamp(0, 1)
    change = (under_draws(function, high, is_random) - under_draws(function, low, is_random)).mean(0)
    return bool((change * (high - low)).sum() >= _LEAST_IN_PLACE * (high - low).square().sum())


def digest(results: Iterable[Tensor]) -> str:
    """Of a few rounded random sums, since the values' last bits vary with the threads and the processor."""
    values = torch.cat([result.flatten() for result in results]).cpu().double()
    with drawn(0):
        sums = [values @ (torch.rand_like(values) * 2 - 1) for _ in range(8)]
    return sha256(json.dumps([round(float(each.nan_to_num()) * 100) for each in sums]).encode())[:16]
