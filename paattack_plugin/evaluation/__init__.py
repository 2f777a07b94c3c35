"""How far each task's score falls under each attack."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .report import rescore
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


def __getattr__(name: str) -> Any:
    """Imported on first use, so that scoring a folder needs no torch."""
    for home in ("tasks", "report", "victims", "run") if name in __all__ else ():
        if found := getattr(importlib.import_module(f".{home}", __name__), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
