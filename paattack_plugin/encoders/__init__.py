from .encoder import Encoder
from .identity import EncoderIdentity
from .loading import load_model, load_processor
from .session import Session

__all__ = ["Encoder", "EncoderIdentity", "Session", "load_model", "load_processor"]
