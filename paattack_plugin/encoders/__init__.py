from .encoder import Encoder
from .identity import EncoderIdentity
from .loading import load_model, load_processor

__all__ = ["Encoder", "EncoderIdentity", "load_model", "load_processor"]
