"""Victims: images and questions in, text out."""

from .base import Victim, as_victim
from .chat import ChatVictim
from .classifiers import ClassifierVictim, ZeroShotVictim
from .factory import make_victim
from .generating import TransformersVictim
from .local import LocalVictim

__all__ = [
    "ChatVictim",
    "ClassifierVictim",
    "LocalVictim",
    "TransformersVictim",
    "Victim",
    "ZeroShotVictim",
    "as_victim",
    "make_victim",
]
