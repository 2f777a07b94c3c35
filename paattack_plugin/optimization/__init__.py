from .apgd import ApgdRule
from .draws import DRAWS, OverDraws
from .loop import Objective, ascend
from .rules import MomentumRule, SignRule, StepRule

__all__ = ["DRAWS", "ApgdRule", "MomentumRule", "Objective", "OverDraws", "SignRule", "StepRule", "ascend"]
