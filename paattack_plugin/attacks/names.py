"""Making the attacks by the names that the commands use."""

import importlib
from typing import Any

from ..checks import check_choice
from ..options import ATTACK_NAMES, METHODS, ignored_options, needs_prototypes
from ..prototypes import Prototypes


def make_attack(name: str, model: Any, prototypes: Prototypes | None = None, **options: Any) -> Any:
    """`model` is a model or an Encoder, and for `auto` a victim.

    Options that belong to another attack are dropped, so that one set serves a whole evaluation.
    """
    check_choice("attack", name, ATTACK_NAMES)
    if needs_prototypes(name) and prototypes is None:
        raise ValueError(f"The attack {name} needs prototypes; build them with `paattack prototypes`.")
    options["prototypes"] = prototypes
    foreign = ignored_options([name], options)
    options = {option: value for option, value in options.items() if option not in foreign}
    module, _, class_name = METHODS[name].path.rpartition(".")
    attack_class = getattr(importlib.import_module(f"..{module}", __package__), class_name)
    preset = name.rpartition("-")[2]
    return (getattr(attack_class, preset) if preset in ("fast", "strong") else attack_class)(model, **options)
