"""The victim's passes for a batch of questions, through the defence."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...defences import Defence, drawn
from ...execution.borrowing import replaced_forward
from ...execution.cpu_kernels import CpuKernels
from ...execution.precision import DTYPES, resolved_precision
from ...images import nearest_levels, to_pillow
from ...preprocessing.rounding import keeping_floats
from ..victims import Victim
from ..victims.base import placement
from .climbing import Ask, Climber, Look
from .losses import Reading

_LOSS_SCALE_CUT = 16


class Passes:
    def __init__(self, victim: Victim, defence: Defence | None, precision: str, rounded: bool) -> None:
        self._victim: Any = victim
        self._defence, self._rounded = defence, rounded
        self.device, own = placement(victim.model)
        # A 16-bit model is too large to cast, and one that we cannot see into is left alone.
        self._casts = own == torch.float32 and isinstance(victim.model, nn.Module)
        stated = next((name for name, dtype in DTYPES.items() if dtype == own), "fp32")
        self.precision = resolved_precision(precision, self.device) if self._casts else stated
        modules = victim.model.modules() if self._casts and self.precision != "fp32" else ()
        self._stems = [each for each in modules if isinstance(each, nn.Conv2d | nn.Conv3d) and each.in_channels == 3]

    @torch.no_grad()
    def ask(self, batch: Sequence[tuple[Climber, Ask]]) -> list[list[str]]:
        """The real answers, in the model's own precision. A pass holds one draw of each question."""
        answers: list[list[str]] = [[] for _ in batch]
        groups = defaultdict(list)
        for index, (climber, request) in enumerate(batch):
            for draw in range(request.draws):
                groups[draw, climber.trial.task].append(index)
        for (_, task), indices in groups.items():
            climbers = [batch[index][0] for index in indices]
            photos = [self._defended(batch[index][0], batch[index][1].photo) for index in indices]
            with drawn(_shared_draw(climbers)):
                found = self._answers(photos, [each.trial.question for each in climbers], task.max_new_tokens)
            for index, answer in zip(indices, found, strict=True):
                answers[index].append(answer)
        return answers

    def _answers(self, photos: list[Tensor], questions: list[Any], length: int) -> Sequence[str]:
        if self._rounded:
            return self._victim.answer([to_pillow(nearest_levels(photo[0])) for photo in photos], questions, length)
        with keeping_floats():
            tops = self._victim.logits(photos, questions[0].options).argmax(1).tolist()
        return [self._victim.answer_text(question, (top,)) for question, top in zip(questions, tops, strict=True)]

    def look(self, batch: Sequence[tuple[Climber, Look]]) -> list[tuple[Reading, Tensor | None]]:
        """All of the batch needs a gradient, or none of it."""
        needs_gradient, scales = batch[0][1].needs_gradient, self.precision == "fp16"
        photos = [request.photo.detach().requires_grad_(needs_gradient) for _, request in batch]
        with torch.set_grad_enabled(needs_gradient):
            readings = self._read(batch, photos)
            if not needs_gradient:
                return [(reading, None) for reading in readings]
            weights = [
                each.value.new_tensor(c.loss_scale if scales else 1)
                for each, (c, _) in zip(readings, batch, strict=True)
            ]
            gradients = torch.autograd.grad([each.value for each in readings], photos, weights)
        results: list[tuple[Reading, Tensor | None]] = []
        for (climber, request), reading, gradient in zip(batch, readings, gradients, strict=True):
            climber.gradients += 1
            if (peak := gradient.abs().max()).isfinite() and reading.value.isfinite():
                value = reading.value.detach().to(self.device)
                results.append((replace(reading, value=value), gradient.contiguous() / peak.clamp_min(1e-30)))
            elif scales and climber.loss_scale > 1 / _LOSS_SCALE_CUT:
                climber.loss_scale /= _LOSS_SCALE_CUT
                results += self.look([(climber, request)])
            else:
                raise RuntimeError(
                    f"The gradient for {climber.trial.name} is NaN or infinite in {self.precision}. Check the "
                    'model\'s weights, or load it in fp32 and pass precision="fp32".'
                )
        return results

    def _read(self, batch: Sequence[tuple[Climber, Look]], photos: list[Tensor]) -> list[Reading]:
        photos = [self._defended(climber, photo) for (climber, _), photo in zip(batch, photos, strict=True)]
        losses = [request.loss for _, request in batch]
        logits: dict[int, list[Tensor]] = {}
        with drawn(_shared_draw([climber for climber, _ in batch])), self._quickly(), keeping_floats(not self._rounded):
            if rows := [row for row, loss in enumerate(losses) if loss.starts]:
                columns = zip(*((photos[r], losses[r].trial.question, losses[r].starts) for r in rows), strict=True)
                logits = dict(zip(rows, self._victim.next_logits(*columns), strict=True))
            return [each.loss.read(photos[row], logits.get(row, []), each.rival) for row, (_, each) in enumerate(batch)]

    def _defended(self, climber: Climber, photo: Tensor) -> Tensor:
        if self._defence is None:
            return photo
        with drawn(climber.next_draw()):
            return self._defence(photo)

    @contextmanager
    def _quickly(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device.type == "cpu":
                stack.enter_context(CpuKernels())
            if self._casts and self.precision != "fp32":
                stack.enter_context(torch.autocast(self.device.type, DTYPES[self.precision]))
            for stem in self._stems:
                stack.enter_context(replaced_forward(stem, partial(_in_fp32, stem.forward)))
            yield


def _in_fp32(forward: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """bf16 cannot tell one level of a pixel from the next."""
    with torch.autocast(pixels.device.type, enabled=False):
        return forward(pixels)


def _shared_draw(climbers: Sequence[Climber]) -> int:
    """Each takes one, so that a question's later draws do not depend on its place in the batch."""
    return sum(climber.next_draw() for climber in climbers)
