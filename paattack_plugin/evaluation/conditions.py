"""The attacks that one command runs, each at each budget."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchattacks.attack import Attack

from ..attacks import make_attack
from ..checks import check_choice, check_pixel_amount, whole_levels
from ..encoders import Encoder
from ..goals import Goal
from ..options import ATTACK_NAMES, METHODS, expand
from ..prototypes import Prototypes
from .report.lines import ENCODER_WORST_CASE, WORST_CASE
from .respondent import Respondent
from .store.attack_folders import NOISE

AttackMaker = Callable[..., Any]
_RESERVED = ("clean", "blind", WORST_CASE, ENCODER_WORST_CASE)


@dataclass(frozen=True)
class Condition:
    """One attack at one budget."""

    name: str
    attack: Any
    victim: Respondent | None = None  # whose loss or captions it uses

    @property
    def goal(self) -> Goal:
        return self.attack.goal


class Conditions:
    """Noise comes first at each budget, and the budgets rise, so that a larger one can start from a smaller one."""

    def __init__(
        self,
        encoder: Encoder,
        attacks: Sequence[str] | Mapping[str, AttackMaker],
        eps: float | Sequence[float],
        prototypes: Prototypes | None,
        options: Mapping[str, Any],
    ) -> None:
        self._encoder, self._options = encoder, options
        listed = eps if isinstance(eps, Sequence) else [eps]
        self.budgets = sorted({whole_levels(check_pixel_amount("eps", each)) / 255 for each in listed})
        if not self.budgets:
            raise ValueError("Give at least one budget in eps.")
        makers = {NOISE: partial(make_attack, NOISE), **_makers(attacks, prototypes)}
        self.names = list(makers)
        # A white-box attack that is given by name is made later, once for each victim that holds the model.
        self._made = {
            (name, budget): _checked(name, make(encoder, eps=budget, **options))
            for budget in self.budgets
            for name, make in makers.items()
            if make is not None
        }
        self.goals = {
            name: self._made[name, self.budgets[0]].goal if makers[name] else METHODS[name].goal for name in makers
        }
        used = [prototypes, *(getattr(attack, "prototypes", None) for attack in self._made.values())]
        self.prototypes = {each.checksum: each for each in set(used) if each is not None and each.guidance}

    def against(self, respondents: Sequence[Respondent]) -> list[Condition]:
        return [
            Condition(name, self._made.get((name, budget)) or self._white_box(name, budget, victim), victim)
            for budget in self.budgets
            for name in self.names
            for victim in self._victims_of(name, respondents)
        ]

    def _victims_of(self, name: str, respondents: Sequence[Respondent]) -> Sequence[Any]:
        if not self.goals[name].is_white_box:
            return [respondents[0] if self.goals[name] is Goal.CAPTION else None]
        holders = [each for each in respondents if each.holds_model]
        if not holders:
            raise ValueError(f"{name} attacks the whole model, so the attacked model must be one of the victims.")
        if len(holders) > 1 and (name, self.budgets[0]) in self._made:
            raise ValueError(
                f"{name} is made for one victim, and {len(holders)} hold the model; evaluate one at a time."
            )
        return holders

    def _white_box(self, name: str, budget: float, respondent: Respondent) -> Any:
        options = {**self._options, "eps": budget}
        if self.goals[name] is Goal.EACH_QUESTION:
            return make_attack(name, respondent.victim, defence=self._encoder.defence, **options)
        return make_attack(name, self._encoder, loss=respondent.victim.loss, **options)


def _makers(attacks: Any, prototypes: Prototypes | None) -> Mapping[str, AttackMaker | None]:
    if not isinstance(attacks, Mapping):
        names = [attacks] if isinstance(attacks, str | Attack) else list(attacks)
        for name in names:
            _refuse_attack_objects(name)
            check_choice("attack", name, ("standard", *ATTACK_NAMES))
        return {
            name: None if METHODS[name].goal.is_white_box else partial(make_attack, name, prototypes=prototypes)
            for name in expand(names)
        }
    for name, make in attacks.items():
        _refuse_attack_objects(make)
        if name in _RESERVED:
            raise ValueError(f"The attack label {name!r} is a line of the table already; choose another.")
        if not re.fullmatch(r"\w[\w .,=+-]*", name):
            raise ValueError(f"The attack label {name!r} names a folder; use letters, digits and . , = + -")
    return attacks


def _refuse_attack_objects(given: Any) -> None:
    maker = getattr(given, "func", given)
    if isinstance(maker, Attack) or (isinstance(maker, type) and issubclass(maker, Attack)):
        _checked("", maker)
    if isinstance(given, Attack):
        kind = type(given).__name__
        raise TypeError(f'evaluate makes each attack itself, for each budget. Pass attacks={{"a label": {kind}}}.')


def _checked(label: str, attack: Any) -> Any:
    if not isinstance(getattr(attack, "goal", None), Goal):
        kind = getattr(attack, "__name__", type(attack).__name__)
        raise TypeError(
            f"{kind}{label and f' ({label})'} is not one of this package's attacks, so evaluate cannot run it through "
            'the model\'s preprocessing. For a white-box figure use attacks=["auto"], or subclass EncoderAttack.'
        )
    return attack
