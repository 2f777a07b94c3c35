"""What the attack is given for a question, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from ..tasks import Question, Task

SURVIVED = "survived"


@dataclass(frozen=True)
class Trial:
    name: str
    image: Image.Image  # clean, and before any defence
    task: Task
    question: Question
    judge: Callable[[Question, str], float]  # an answer's score, from 0 to 100


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    levels: Tensor  # uint8 (3, H, W) on the CPU: the image with the worst answer seen
    gradients: int
    stage: str  # where it broke, or SURVIVED
    signs: tuple[str, ...]  # keys of SIGNS
    precision: str  # of the gradient passes
    seconds: float  # its share of the passes that it took part in
