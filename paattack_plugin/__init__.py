"""PA-Attack (Mei et al., arXiv 2602.19418) as a torchattacks plugin."""

from .attacks import AttackResult, AttackVLM, MixAttack, PAAttack, SignNoise, VEAttack
from .encoders import Encoder, load_model
from .images import read_image, save_png, to_uint8
from .prototypes import Prototypes
from .version import __version__

__all__ = [
    "AttackResult",
    "AttackVLM",
    "Encoder",
    "MixAttack",
    "PAAttack",
    "Prototypes",
    "SignNoise",
    "VEAttack",
    "__version__",
    "load_model",
    "read_image",
    "save_png",
    "to_uint8",
]
