from ..options import ATTACK_NAMES, expand, ignored_options, needs_prototypes
from .apgd import WhiteBoxAPGD
from .attackvlm import AttackVLM
from .base import EncoderAttack
from .centroid import CentroidAttack
from .m_attack import MAttack
from .mix import MixAttack
from .names import make_attack
from .noise import SignNoise
from .pa import PAAttack
from .result import AttackResult
from .veattack import VEAttack
from .vt import VTAttack

__all__ = [
    "ATTACK_NAMES",
    "AttackResult",
    "AttackVLM",
    "CentroidAttack",
    "EncoderAttack",
    "MAttack",
    "MixAttack",
    "PAAttack",
    "SignNoise",
    "VEAttack",
    "VTAttack",
    "WhiteBoxAPGD",
    "expand",
    "ignored_options",
    "make_attack",
    "needs_prototypes",
]
