from .loop import MomentumRule, Objective, ascend

__all__ = ["MomentumRule", "Objective", "ascend"]
