"""How one run is going: its best point, and whether more steps could still reach the boundary."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from torch import Tensor

from .losses import Reading

_RISING_STEPS, _RISING_SHARE = 10, 0.05  # AutoAttack's own check
_FLAT_SHARE = 0.01


@dataclass(frozen=True)
class Patience:
    """A run ends once the boundary is further than `reach` times what the later half of its steps gained."""

    steps: int  # that it takes in any case
    reach: float
    near: float  # it goes on while the gap is under this share of all that was gained


@dataclass
class Progress:
    window: int  # the steps that a value is averaged over, on a random path
    is_aimed: bool = False
    clean_value: float | None = None  # by default the first
    photo: Tensor | None = None  # the best; on a random path the last, since the best may be a lucky draw
    reading: Reading | None = None  # there
    height: float = -math.inf  # its lead, or its value where the loss has no lead
    reached: bool = False  # whether the real answer fell to the loss's floor
    met_zero_gradient: bool = False
    readings: list[Reading] = field(default_factory=list)
    bests: list[float] = field(default_factory=list)  # after each step

    def add(self, photo: Tensor, reading: Reading) -> None:
        self.readings.append(reading)
        value = fmean(float(each.value) for each in self.readings[-self.window :])
        if self.clean_value is None:
            self.clean_value = value
        best = value if len(self.readings) <= self.window else max(value, self.bests[-1])
        if self.window > 1 or not self.bests or value > self.bests[-1]:
            self.photo, self.reading, self.height = photo, reading, fmean(self.recent_heights)
        self.bests.append(best)

    @property
    def recent_heights(self) -> list[float]:
        return [float(each.value) if each.lead is None else each.lead for each in self.readings[-self.window :]]

    @property
    def gap(self) -> float:
        return -(self.bests[-1] if self.is_aimed else self.height)

    @property
    def gain(self) -> float:
        return self.bests[-1] - (self.clean_value or 0)

    def has_stalled(self, patience: Patience) -> bool:
        if len(self.bests) < patience.steps * math.sqrt(self.window):
            return False
        lately = self.bests[-1] - self.bests[len(self.bests) // 2 - 1]
        if self.readings[-1].lead is None:
            return lately <= _FLAT_SHARE * self.gain
        return self.gap > max(patience.reach * lately, patience.near * self.gain)

    def is_still_rising(self, earlier: "Progress") -> bool:
        bests = earlier.bests + self.bests
        return bests[-1] - bests[-_RISING_STEPS - 1 :][0] > _RISING_SHARE * self.gain > 0
