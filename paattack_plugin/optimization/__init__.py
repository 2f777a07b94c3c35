from .apgd import ApgdRule
from .loop import Objective, ascend
from .rules import MomentumRule, SignRule, StepRule

__all__ = ["ApgdRule", "MomentumRule", "Objective", "SignRule", "StepRule", "ascend"]
