from .encoder import Encoder
from .identity import EncoderIdentity
from .loading import load_model

__all__ = ["Encoder", "EncoderIdentity", "load_model"]
