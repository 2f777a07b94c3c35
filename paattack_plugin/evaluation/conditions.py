"""The attacks that one command runs, each at each budget."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..attacks import EncoderAttack, expand, make_attack
from ..checks import check_pixel_amount
from ..encoders import Encoder
from ..runs.attack_run import file_budget
from .attack_folders import NOISE, folder_of
from .scoring import ENCODER_WORST_CASE, WORST_CASE

AttackMaker = Callable[..., EncoderAttack]
_RESERVED = ("clean", "blind", WORST_CASE, ENCODER_WORST_CASE)


@dataclass(frozen=True)
class Condition:
    """One attack at one budget, and the folder for its images."""

    name: str
    attack: EncoderAttack
    root: Path


def make_conditions(
    encoder: Encoder,
    attacks: Sequence[str] | Mapping[str, AttackMaker],
    eps: float | Sequence[float],
    out: Path,
    options: Mapping[str, Any],
    by_name_options: Mapping[str, Any],
) -> list[Condition]:
    """Noise comes first at each budget. `by_name_options` go only to attacks that are given by name."""
    if not isinstance(attacks, Mapping):
        names = expand([attacks] if isinstance(attacks, str) else attacks)
        attacks = {name: partial(make_attack, name, **by_name_options) for name in names}
    makers: dict[str, AttackMaker] = {NOISE: partial(make_attack, NOISE), **attacks}
    for name in makers:
        if name in _RESERVED:
            raise ValueError(f"The attack label {name!r} is a line of the table already; choose another.")
        if not re.fullmatch(r"\w[\w .,=+-]*", name):
            raise ValueError(f"The attack label {name!r} names a folder; use letters, digits and . , = + -")
    budgets = [file_budget(check_pixel_amount("eps", each)) for each in (eps if isinstance(eps, Sequence) else [eps])]
    if not budgets:
        raise ValueError("Give at least one budget in eps.")
    return [
        Condition(name, make(encoder, eps=budget, **options), folder_of(out, name, budget))
        for budget in dict.fromkeys(budgets)
        for name, make in makers.items()
    ]
