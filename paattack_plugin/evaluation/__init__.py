"""How far each task's score falls under each attack."""

from .outputs import rescore
from .run import evaluate
from .tasks import Captions, Choices, Classes, Detection, Pope, Task, Vqa
from .victims import ChatVictim, ClassifierVictim, TransformersVictim, Victim, ZeroShotVictim, make_victim

__all__ = [
    "Captions",
    "ChatVictim",
    "Choices",
    "Classes",
    "ClassifierVictim",
    "Detection",
    "Pope",
    "Task",
    "TransformersVictim",
    "Victim",
    "Vqa",
    "ZeroShotVictim",
    "evaluate",
    "make_victim",
    "rescore",
]
