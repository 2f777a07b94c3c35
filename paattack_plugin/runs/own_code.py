"""Digests of the user's own code, which no setting describes, so that an edit is not given the old results."""

from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from ..defences import drawn
from ..encoders import Encoder
from ..encoders.families.custom import CustomTower
from ..execution.borrowing import borrowed
from ..files import name_hash
from ..options import OPTIONS

_PLAIN = bool | int | float | str
_LIBRARIES = ("paattack_plugin", "torchattacks", "torch", "builtins", "abc")
_PROBE_SIZE = (224, 224)  # for an encoder that takes any


def attack_digest(attack: Any) -> str | None:
    """Of a user's subclass: its methods, the functions and plain values that they name, and its own attributes."""
    own = [kind for kind in type(attack).__mro__ if _is_own(kind)]
    if not own:
        return None
    members = [member for kind in own for name, member in vars(kind).items() if not name.startswith("__")]
    known = {*OPTIONS, "progress", "model_name"}
    members += [value for name, value in vars(attack).items() if name not in known and not name.startswith("_")]
    return name_hash(*(part for member in members for part in _parts(member, set())))


def _is_own(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] not in _LIBRARIES


def _parts(value: Any, seen: set[FunctionType]) -> Iterator[Any]:
    if isinstance(value, _PLAIN):  # type: ignore[arg-type]
        yield value
    elif isinstance(value, FunctionType) and _is_own(value) and value not in seen:
        seen.add(value)
        codes = list(_nested(value.__code__))
        yield [(each.co_code.hex(), each.co_names) for each in codes]
        named = [value.__globals__.get(name) for each in codes for name in each.co_names]
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        for each in [*(constant for code in codes for constant in code.co_consts), *named, *held]:
            yield from _parts(each, seen)
    elif isinstance(value, tuple):
        yield from (part for each in value for part in _parts(each, seen))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, CodeType) for inner in _nested(each))


def behaviour_digest(encoder: Encoder) -> str:
    """Of what the encoder gives for one probe, to three digits. It follows any code on the way to the tokens."""
    plain = encoder.with_defence(None)
    with torch.no_grad(), borrowed(plain.model), drawn(0):
        probe = torch.rand(1, 3, *(plain.tower.size or _PROBE_SIZE))
        read = [plain.tokens(probe)]
        if isinstance(plain.tower, CustomTower) and plain.tower.has_class_token:
            read.append(plain.attention(probe))
        # Random sums, as a final norm gives every input the same mean and length.
        sums = [each.flatten().float().cpu() @ torch.randn(each.numel(), 2) for each in read]
    return name_hash([each.shape for each in read], [f"{value:.3g}" for each in sums for value in each.tolist()])
