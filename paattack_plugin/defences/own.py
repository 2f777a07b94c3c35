"""A user's function as a defence."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_pixel_range
from ..execution.precision import is_out_of_memory
from ..gradients import with_gradient
from .draws import drawn, uses_randomness
from .probing import PROBE_SIDES, BatchFunction, digest, has_gradient, keeps_pixels_in_place, probe_image, under_draws

_CPU = torch.device("cpu")


class OwnFunction:
    """It gets one photo at a time, as it does before a victim. So each has its own draw, and none affects another."""

    def __init__(self, apply: BatchFunction, smooth: BatchFunction | None) -> None:
        if not (callable(apply) and (smooth is None or callable(smooth))):
            raise TypeError("Defence takes functions of a [0, 1] batch. For a name, write Defence.of('jpeg:75').")
        self._apply, self._smooth = apply, smooth
        self.name = _name_of(apply)
        self._examine()

    def __call__(self, photos: Tensor) -> Tensor:
        if photos.device not in self._devices:
            self._devices[photos.device] = self._working_probe(photos.device).device
        moved = photos.to(self._devices[photos.device])
        return torch.cat([self._defend(photo) for photo in moved.split(1)]).to(photos.device)

    def _defend(self, photo: Tensor) -> Tensor:
        seed = int(torch.randint(2**62, (), device="cpu")) if self.is_random else 0
        with drawn(seed), torch.set_grad_enabled(photo.requires_grad and self.gradient == "exact"):
            value = self._value(photo)
        if value.requires_grad or not photo.requires_grad:
            return value
        if self._misleads:
            raise ValueError(
                f"The defence {self.name} has no gradient, and it moves or smears pixels, so the identity's would lead "
                "the attack nowhere. Write it in torch, or give a like function in torch as its stand-in: smooth=..."
            )
        if self._smooth is None or self.gradient == "identity":  # or a branch that no probe took has none
            return with_gradient(value, photo)
        with drawn(seed):
            return with_gradient(value, self._run(self._smooth, photo))

    def fingerprint(self) -> str:
        """Of what it does now, which may have changed through a closure, a global or a module's weights."""
        probe = self._examine()
        functions = [self._apply] if self._smooth is None else [self._apply, self._smooth]
        return digest(under_draws(partial(self._run, each), probe, self.is_random) for each in functions)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _examine(self) -> Tensor:
        """Find its traits, and return the probe that showed them."""
        probe = self._working_probe(_CPU)
        self._devices = {_CPU: probe.device}  # where it runs, by where the photos are
        self.is_random = uses_randomness(partial(self._value, probe))
        first, second = (under_draws(self._value, probe, self.is_random) for _ in range(2))
        if (first - second).abs().mean() > 1e-4:
            raise ValueError(
                f"The defence {self.name} gives different results under the same seed, so no run with it could be "
                "repeated. Draw from the global generator of torch, numpy or Python, or seed your own from one at "
                "each call: np.random.default_rng(np.random.randint(2**31))."
            )
        function, word = (self._apply, "exact") if self._smooth is None else (self._smooth, "smooth")
        self.gradient = word if has_gradient(partial(self._run, function), probe, self.is_random) else "identity"
        self._misleads = self.gradient == "identity" and not keeps_pixels_in_place(self._value, probe, self.is_random)
        return probe

    def _working_probe(self, preferred: torch.device) -> Tensor:
        """Of the first size, and on the first device, that the function takes."""
        weights = self._apply.parameters() if isinstance(self._apply, nn.Module) else ()
        devices = [preferred, *(weight.device for weight in weights), _CPU, torch.accelerator.current_accelerator(True)]
        errors = []
        for side, device in product(PROBE_SIDES, filter(None, dict.fromkeys(devices))):
            probe = probe_image(side).to(device)
            try:
                under_draws(partial(self._run, self._apply), probe, is_random=False)
                return probe
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(error)
        if isinstance(errors[0], _Refusal):
            raise errors[0]
        raise ValueError(
            f"The defence {self.name} failed on a (1, 3, 224, 224) batch in [0, 1]: {errors[0]!r}. It must take a "
            "batch of any size. For a function of a Pillow image, write Defence.from_pillow(function)."
        ) from errors[0]

    def _value(self, photo: Tensor) -> Tensor:
        value = self._run(self._apply, photo)
        check_pixel_range(
            value, f"The defence {self.name} gave these. End it with .clamp(0, 1), and leave normalising to the model."
        )
        return value

    def _run(self, function: BatchFunction, photo: Tensor) -> Tensor:
        photo = photo.clone()  # it may work in place
        if photo.requires_grad:
            photo.register_hook(_finite)
        with torch.autocast(photo.device.type, enabled=False):
            if isinstance(function, nn.Module) and any(part.training for part in function.modules()):
                statistics = {name: buffer.clone() for name, buffer in function.named_buffers()}
                result = torch.func.functional_call(function, statistics, photo)
            else:
                result = function(photo)
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            found = result.dtype if isinstance(result, Tensor) else type(result).__name__
            raise _Refusal(f"The defence {self.name} must return a tensor of floats in [0, 1], not {found}.")
        if result.shape != photo.shape:
            raise _Refusal(
                f"The defence {self.name} changes a photo's size, from {tuple(photo.shape)} to {tuple(result.shape)}. "
                "End it by resizing or padding back to the size that it was given; the model's own resizing follows."
            )
        return result.to(photo)


class _Refusal(ValueError):
    """Ours, and not an error of the function's own."""


def _finite(gradient: Tensor) -> Tensor:
    """A root, as in gamma correction, is infinitely steep at black."""
    largest = gradient.nan_to_num(0, 0, 0).abs().amax()
    return gradient.nan_to_num(0).clamp(-largest, largest)


def _name_of(function: Any) -> str:
    while hasattr(function, "func"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")
