"""PA-Attack (Mei et al., arXiv 2602.19418) as a torchattacks plugin."""

import importlib
from typing import TYPE_CHECKING, Any

from .version import __version__

if TYPE_CHECKING:
    from .attacks import (
        AttackResult,
        AttackVLM,
        CentroidAttack,
        MAttack,
        MixAttack,
        PAAttack,
        SignNoise,
        VEAttack,
        VTAttack,
        WhiteBoxAPGD,
    )
    from .defences import Defence
    from .encoders import Encoder, load_model, load_processor
    from .evaluation.auto import WhiteBoxAuto
    from .images import read_image, save_png, to_uint8
    from .prototypes import Prototypes

__all__ = [
    "AttackResult",
    "AttackVLM",
    "CentroidAttack",
    "Defence",
    "Encoder",
    "MAttack",
    "MixAttack",
    "PAAttack",
    "Prototypes",
    "SignNoise",
    "VEAttack",
    "VTAttack",
    "WhiteBoxAPGD",
    "WhiteBoxAuto",
    "__version__",
    "load_model",
    "load_processor",
    "read_image",
    "save_png",
    "to_uint8",
]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line starts without torch."""
    for home in (
        ("images", "defences", "encoders", "prototypes", "attacks", "evaluation.auto") if name in __all__ else ()
    ):
        if found := getattr(importlib.import_module(f".{home}", __name__), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
