from .attackvlm import AttackVLM
from .base import EncoderAttack
from .mix import MixAttack
from .names import ATTACK_NAMES, make_attack, needs_prototypes
from .noise import SignNoise
from .pa import PAAttack
from .result import AttackResult
from .veattack import VEAttack

__all__ = [
    "ATTACK_NAMES",
    "AttackResult",
    "AttackVLM",
    "EncoderAttack",
    "MixAttack",
    "PAAttack",
    "SignNoise",
    "VEAttack",
    "make_attack",
    "needs_prototypes",
]
