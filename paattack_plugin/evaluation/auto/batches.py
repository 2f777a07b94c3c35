"""Keeping a batch of questions full, and giving each what its stages ask for."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from ...execution.precision import is_out_of_memory
from .climbing import Ask, Climber, Look, Steps
from .passes import Passes


@dataclass(eq=False)
class Place:
    """A question in the batch."""

    climber: Climber
    steps: Steps[list[str]]
    request: Look | Ask | None = None  # None once it has left
    signs: list[str] = field(default_factory=list)

    def send(self, reply: Any) -> "Place":
        try:
            self.request = self.steps.send(reply)
        except StopIteration as stop:
            self.request, self.signs = None, stop.value
        return self

    @property
    def urgency(self) -> int:
        """Answers come first, as they free places. Gradients come last, so that their batch is full."""
        return 2 if isinstance(self.request, Ask) else int(self.request is not None and not self.request.needs_gradient)


def serve(waiting: Iterator[Place], passes: Passes, size: int) -> Iterator[Place]:
    """Yields each question as it leaves. The batch halves if memory runs out."""
    places: list[Place] = []
    while places := places + [place.send(None) for place in islice(waiting, max(0, size - len(places)))]:
        urgency = max(place.urgency for place in places)
        served = [place for place in places if place.urgency == urgency][:size]
        batch: Any = [(place.climber, place.request) for place in served]
        started = time.perf_counter()
        with torch.inference_mode(False), torch.autocast(passes.device.type, enabled=False):
            try:
                replies = passes.ask(batch) if isinstance(served[0].request, Ask) else passes.look(batch)
            except RuntimeError as error:
                if len(served) == 1 or not is_out_of_memory(error):
                    raise
                size = len(served) // 2
                continue
            for place, reply in zip(served, replies, strict=True):
                place.send(reply)
        for place in served:
            place.climber.seconds += (time.perf_counter() - started) / len(served)
        yield from [place for place in places if place.request is None]
        places = [place for place in places if place.request is not None]
