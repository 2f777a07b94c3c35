"""What an evaluation needs of any victim, and the victim that a plain function makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from PIL import Image
from torch import Tensor

from ...encoders import Encoder
from ..tasks import Question

VictimFunction = Callable[[list[Image.Image], list[str]], Sequence[str]]


class Victim(ABC):
    """A subclass answers a batch and says who it is."""

    model: Any = None  # the module that answers, if it runs in this process

    @abstractmethod
    def answer(self, images: list[Image.Image], questions: Sequence[Question], max_new_tokens: int) -> Sequence[str]:
        """One answer for each image and its question."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values that cover all that can be seen to change an answer."""

    def may_change_unseen(self) -> bool:
        """Whether answers can change while `identity` does not, so that stored ones need checking."""
        return True

    def prompt(self, question: Question) -> str:
        """The text that this victim is sent."""
        return question.prompt

    def facing(self, encoder: Encoder, keep_size: bool, photo: Image.Image) -> "Victim":
        """The victim to ask about files made against `encoder`. Raises if it would misread `photo`, one of them."""
        return self

    def remembering(self) -> AbstractContextManager[None]:
        """A block that asks about a few images, in which the work done for each may be kept."""
        return nullcontext()

    def version_1_key(self, name: str) -> str | None:
        """The key of the answers in a version 1 folder that may be this victim's."""
        return None

    def loss(self, photo: Tensor, questions: Sequence[Question]) -> Tensor:
        """The mean cross-entropy of the references, for a differentiable (1, 3, H, W) photo in [0, 1]."""
        raise TypeError("A white-box attack needs gradients, which a function or a served model does not give.")


class FunctionVictim(Victim):
    def __init__(self, function: VictimFunction) -> None:
        self.function = function

    def answer(self, images: list[Image.Image], questions: Sequence[Question], max_new_tokens: int) -> Sequence[str]:
        return self.function(images, [question.prompt for question in questions])

    def identity(self) -> dict[str, Any]:
        return {"kind": "function"}

    def version_1_key(self, name: str) -> str:
        return name


def as_victim(victim: Victim | VictimFunction) -> Victim:
    if isinstance(victim, Victim):
        return victim
    if not callable(victim):
        raise TypeError(f"A victim is a Victim, or a function of images and prompts; got {victim!r:.60}.")
    return FunctionVictim(victim)
