from .visual_weights import load_visual_weights, read_visual_weights

__all__ = ["load_visual_weights", "read_visual_weights"]
