"""Boxes, and reading them from an answer."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from .replies import plain_words, without_reasoning

SCALE = 1000
_FARTHEST = 1e9
_CORNER_KEYS = ("bbox_2d", "bbox", "box", "bounding_box", "box_2d")
_LABEL_KEYS = ("label", "class", "category", "name")
_CONFIDENCE_KEY = re.compile("conf|score|prob|(?<!un)certainty|likelihood", re.I)  # anywhere in the key
_OBJECT = re.compile(r"\{[^{}]*\}")
_NUMBER = r"-?\d{1,9}(?:\.\d{1,20})?"
_GAP = r"[\s,()\[\]]{1,20}"
# InternVL's dog[[1, 2, 3, 4]] and Qwen2-VL's dog(1,2),(3,4); then PaliGemma's <loc0002><loc0001><loc0004><loc0003> dog.
_AFTER_LABEL = re.compile(rf"[\[(] ?({_NUMBER}){_GAP}({_NUMBER}){_GAP}({_NUMBER}){_GAP}({_NUMBER}) ?[\])]")
_BEFORE_LABEL = re.compile(r"<loc(\d{4})>" * 4 + r"([^;<\n]*)")
_Entry = tuple[Any, Any, float | None]  # a label and corners, as they were written, and a confidence


class Box(NamedTuple):
    label: str
    left: float
    top: float
    right: float
    bottom: float
    is_crowd: bool = False

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.right, self.bottom

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.label, self.left * across, self.top * down, self.right * across, self.bottom * down)


class Found(NamedTuple):
    box: Box
    confidence: float


@lru_cache(maxsize=2**10)
def read_boxes(answer: str, classes: tuple[str, ...]) -> tuple[Found, ...] | None:
    """Every whole box, however they are parted, less those of other classes. None if it has none, and no empty list."""
    text = without_reasoning(answer)
    entries = [*_in_objects(text)] or [*_in_text(text)]
    if not (found := [each for entry in entries if (each := _found(*entry))]):
        return () if not entries and re.search(r"\[\s*\]", text) else None
    names = _class_names(classes)
    labels = [names.get(each.box.label) or names.get(plain_words(each.box.label)) for each in found]
    return tuple(
        Found(Box(label, *box.corners), confidence)
        for (box, confidence), label in zip(found, labels, strict=True)
        if label
    )


@lru_cache(maxsize=64)
def _class_names(classes: tuple[str, ...]) -> dict[str, str]:
    return {plain_words(name): name for name in classes} | {name: name for name in classes}


def _in_objects(text: str) -> Iterator[_Entry]:
    for entry in map(_parsed, _OBJECT.findall(text)):
        label, corners = (
            next((entry[key] for key in keys if key in entry), None) for keys in (_LABEL_KEYS, _CORNER_KEYS)
        )
        given = (
            _number(str(value).removesuffix("%")) for key, value in entry.items() if _CONFIDENCE_KEY.search(str(key))
        )
        confidence = next((each for each in given if each is not None), None)
        if label is not None and isinstance(corners, list | tuple):
            for each in corners if corners and isinstance(corners[0], list) else [corners]:
                is_turned = entry.get("box_2d") is corners and isinstance(each, list) and len(each) == 4  # Google's
                yield label, [each[1], each[0], each[3], each[2]] if is_turned else each, confidence


def _parsed(text: str) -> dict[Any, Any]:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return entry if isinstance(entry := parse(text), dict) else {}
    return {}


def _in_text(text: str) -> Iterator[_Entry]:
    for top, left, bottom, right, name in _BEFORE_LABEL.findall(text):
        yield name.strip(), [left, top, right, bottom], None
    if "{" in text:  # JSON that was cut off in its first box
        return
    label, start = "", 0
    for box in _AFTER_LABEL.finditer(text):
        lines = re.sub(r"<[^<>]*>|^\d+[.)]", " ", text[start : box.start()], flags=re.M).splitlines()
        label, start = next(filter(None, map(plain_words, reversed(lines))), label), box.end()
        if label:
            yield label, box.groups(), None


def _found(label: Any, corners: Any, confidence: float | None) -> Found | None:
    numbers = list(map(_number, corners)) if isinstance(corners, list | tuple) else []
    if len(numbers) != 4 or None in numbers:
        return None
    certainty = 1.0 if confidence is None else confidence / 100 if confidence > 1 else confidence
    return Found(Box(str(label), *numbers), certainty)  # type: ignore[arg-type]


def _number(value: Any) -> float | None:
    try:
        return number if abs(number := float(value)) < _FARTHEST else None
    except (ValueError, TypeError, OverflowError):
        return None
