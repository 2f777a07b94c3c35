"""The attacks by the names that the commands use."""

from typing import Any

from torch import nn

from ..checks import check_choice
from ..encoders import Encoder
from ..prototypes import Prototypes
from .attackvlm import AttackVLM
from .base import EncoderAttack
from .mix import MixAttack
from .noise import SignNoise
from .pa import PA_OPTIONS, PAAttack
from .veattack import VEAttack

ATTACKS: dict[str, type[EncoderAttack]] = {
    "pa": PAAttack,
    "veattack": VEAttack,
    "attackvlm": AttackVLM,
    "mix": MixAttack,
}
ATTACK_NAMES = (*(name + preset for name in ATTACKS for preset in ("", "-fast", "-strong")), "noise")
_OWN_OPTIONS = {
    "pa": PA_OPTIONS,
    "mix": ("words", "tokenizer", "text_embeddings"),
}


def needs_prototypes(name: str) -> bool:
    return name.partition("-")[0] == "pa"


def make_attack(
    name: str, model: nn.Module | Encoder, prototypes: Prototypes | None = None, **options: Any
) -> EncoderAttack:
    """Options that belong to another attack are dropped, so that one set serves a whole evaluation."""
    check_choice("attack", name, ATTACK_NAMES)
    method, _, preset = name.partition("-")
    foreign = {option for other, own in _OWN_OPTIONS.items() if other != method for option in own}
    options = {option: value for option, value in options.items() if option not in foreign}
    if needs_prototypes(name):
        if prototypes is None:
            raise ValueError(f"The attack {name} needs prototypes; build them with `paattack prototypes`.")
        options["prototypes"] = prototypes
    attack_class = SignNoise if name == "noise" else ATTACKS[method]
    return (getattr(attack_class, preset) if preset else attack_class)(model, **options)
