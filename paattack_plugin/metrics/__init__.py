"""Scores as plain functions. CIDEr, accuracies and F1 are on the paper's 0 to 100 scale."""

from .answers import f1_score, is_yes, matches_choice
from .cider import cider, cider_by_image
from .srr import score_reduction_rate
from .vqa import normalize_answer, vqa_accuracy

__all__ = [
    "cider",
    "cider_by_image",
    "f1_score",
    "is_yes",
    "matches_choice",
    "normalize_answer",
    "score_reduction_rate",
    "vqa_accuracy",
]
