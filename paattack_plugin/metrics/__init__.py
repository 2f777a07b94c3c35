"""Scores as plain functions. CIDEr, accuracies, F1 and AP are on the paper's 0 to 100 scale."""

from .cider import cider, cider_by_image
from .named_option import read_choice, read_class
from .replies import final_answer, is_unreadable
from .short_answers import anls, exact_match, matches_short_answer, relaxed_accuracy
from .srr import score_reduction_rate
from .vqa import normalize_answer, normalize_text_vqa, vqa_accuracy
from .yes_no import f1_score, is_yes, read_yes_no

__all__ = [
    "anls",
    "cider",
    "cider_by_image",
    "exact_match",
    "f1_score",
    "final_answer",
    "is_unreadable",
    "is_yes",
    "matches_short_answer",
    "normalize_answer",
    "normalize_text_vqa",
    "read_choice",
    "read_class",
    "read_yes_no",
    "relaxed_accuracy",
    "score_reduction_rate",
    "vqa_accuracy",
]
