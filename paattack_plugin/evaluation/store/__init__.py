"""The evaluation folder. Each thing in it is keyed by all that decides it, and no command overwrites another's."""

from .answers import Answer, AnswerLog, answer_key
from .attack_folders import AttackedFile, AttackFolder, encoder_key
from .records import Asked, Goals, Photo, QuestionSet, Run, Scoring, TaskEntry, VictimEntry, kind_of
from .store import ImageFile, Store

__all__ = [
    "Answer",
    "AnswerLog",
    "Asked",
    "AttackFolder",
    "AttackedFile",
    "Goals",
    "ImageFile",
    "Photo",
    "QuestionSet",
    "Run",
    "Scoring",
    "Store",
    "TaskEntry",
    "VictimEntry",
    "answer_key",
    "encoder_key",
    "kind_of",
]
