"""Values from the text of flags."""

import json
from decimal import Decimal
from typing import Any

from .checks import check_count, check_number, check_pixel_amount, check_positive, whole_levels

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def parse_number(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return check_number("it", float(numerator) / float(denominator if slash else 1))
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text!r} is not a number; write it like 4/255 or 0.0157.") from None


def parse_step_size(text: str) -> float:
    return check_positive("it", parse_number(text))


def parse_integer(text: str) -> int:
    if not text.strip().removeprefix("-").isdecimal():
        raise ValueError(f"{text!r} is not a whole number.")
    return int(text)


def parse_count(text: str) -> int:
    return check_count("it", parse_integer(text))


def parse_steps(text: str) -> int | tuple[int, ...]:
    """As in Python, 6 is a total, and 6, is one stage."""
    return tuple(map(parse_count, text.removesuffix(",").split(","))) if "," in text else parse_count(text)


def parse_budget(text: str) -> float:
    """Whole 8-bit levels. 0.031 is how people write 8/255, though it is a little less."""
    eps = check_pixel_amount("eps", parse_number(text))
    digits = 0 if "/" in text else -int(Decimal(text).as_tuple().exponent)
    if digits >= 3 and round(nearest := round(eps * 255) / 255, digits) == eps:
        eps = nearest
    return whole_levels(eps) / 255


def parse_processor_setting(text: str) -> tuple[str, Any]:
    key, _, value = (part.strip() for part in text.partition("="))
    if not (key and value):
        raise ValueError(f"write KEY=VALUE, such as do_image_splitting=false, not {text!r}.")
    try:
        return key, json.loads(_PYTHON_WORDS.get(value, value))
    except ValueError:
        raise ValueError(
            f"{value!r} is not JSON. Write false, 512, '\"text\"' or '{{\"longest_edge\": 512}}'."
        ) from None
