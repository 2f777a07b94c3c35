"""Scores as plain functions. CIDEr, accuracies, F1 and AP are on the paper's 0 to 100 scale."""

from .answers import f1_score, is_unreadable, is_yes, matches_short_answer, read_yes_no
from .choices import matches_choice, read_choice, read_class
from .cider import cider, cider_by_image
from .srr import score_reduction_rate
from .vqa import normalize_answer, normalize_text_vqa, vqa_accuracy

__all__ = [
    "cider",
    "cider_by_image",
    "f1_score",
    "is_unreadable",
    "is_yes",
    "matches_choice",
    "matches_short_answer",
    "normalize_answer",
    "normalize_text_vqa",
    "read_choice",
    "read_class",
    "read_yes_no",
    "score_reduction_rate",
    "vqa_accuracy",
]
