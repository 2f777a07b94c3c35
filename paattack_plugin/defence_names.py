"""The names of the built-in defences, such as jpeg:75. It imports no torch, so that flags are checked at once."""

from contextlib import suppress
from typing import NamedTuple


class _Value(NamedTuple):
    example: float  # its type is the value's
    meaning: str
    lowest: float
    highest: float


_VALUES = {
    "jpeg": _Value(75, "a whole quality", 1, 100),
    "blur": _Value(1.0, "a standard deviation in pixels", 0.3, 50),  # a narrower one changes no 8-bit value
    "bits": _Value(4, "a whole number of bits", 1, 7),
    "noise": _Value(0.03, "a standard deviation in [0, 1] pixel units", 0.001, 1),
    "resize": _Value(0.6, "the smallest scale", 0.05, 0.99),
}
DEFENCE_EXAMPLES = ", ".join(f"{kind}:{value.example}" for kind, value in _VALUES.items())


def parse_defence_name(name: str) -> tuple[str, float]:
    kind, _, text = name.partition(":")
    if kind not in _VALUES:
        raise ValueError(f"There is no defence {name!r}. Write NAME:VALUE, as in {DEFENCE_EXAMPLES}.")
    example, meaning, lowest, highest = _VALUES[kind]
    with suppress(ValueError):
        if lowest <= (value := type(example)(text)) <= highest:
            return kind, value
    raise ValueError(f"{kind} takes {meaning} from {lowest} to {highest}, as in {kind}:{example}; got {name!r}.")
