from .prototypes import GuidanceImage, Prototypes

__all__ = ["GuidanceImage", "Prototypes"]
