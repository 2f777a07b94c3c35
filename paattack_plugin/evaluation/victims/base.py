"""What an evaluation needs of any victim, and the victim that a plain function makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from ...encoders import Encoder
from ...execution.borrowing import borrowed
from ...execution.turns import device_in_turn, take_turn
from ..tasks import Question
from .white_box import check_loss_follows_answers

VictimFunction = Callable[[list[Image.Image], list[str]], Sequence[str]]
USUAL_BATCH = 8
LARGEST_BATCH = 128  # past this a GPU gains little
_held_models: set[nn.Module] = set()


class Victim(ABC):
    """A subclass answers a batch and says who it is."""

    model: Any = None  # the module that answers, if it runs in this process
    _unused_in_answering: ClassVar[tuple[str, ...]] = ()  # methods that a subclass may take for the way in

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        ours = [kind for kind in cls.__mro__ if kind.__module__.startswith(f"{__package__}.")]
        overridden = {name for kind in cls.__mro__ if kind not in ours for name in vars(kind)}
        entries = {"answer", "__call__", "inputs", "_inputs"}.difference(cls._unused_in_answering)
        if (unused := sorted(overridden.intersection(cls._unused_in_answering))) and not overridden & entries:
            raise TypeError(
                f"{cls.__name__} defines {unused[0]}, which {ours[0].__name__} never calls when it answers, so it "
                "would change nothing. For a defence, pass defence= (see docs/defences.md); else override `answer`."
            )
        return super().__new__(cls)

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

    def runs(self, encoder: Encoder) -> bool:
        """Whether this victim has the attacked encoder's weights."""
        if self.model is encoder.model:
            return True
        try:
            weights = Encoder(self.model, processor=getattr(self, "processor", None)).identity(weights=True).weights
        except (TypeError, ValueError):  # a tower that cannot be attacked is not the attacked one
            return False
        return weights is not None and weights == encoder.identity(normalization=False, weights=True).weights

    def checked_against(self, encoder: Encoder, keep_size: bool, photo: Image.Image) -> "Victim":
        """The victim to ask about files made against `encoder`. Raises if it would misread `photo`, one of them."""
        return self

    def prompts_at_once(self, image: Image.Image, question: Question, max_new_tokens: int) -> int:
        """How many such prompts make a batch, where the user has not said."""
        return USUAL_BATCH

    def caching_images(self) -> AbstractContextManager[None]:
        """A block that asks about a few images, in which the work done for each may be kept."""
        return nullcontext()

    @contextmanager
    def holding_model(self) -> Iterator[None]:
        """Borrows the model, unless an outer block has. One block around many calls saves a copy for each."""
        with ExitStack() as stack:
            if isinstance(self.model, nn.Module) and self.model not in _held_models:
                take_turn(self.model)
                stack.enter_context(borrowed(self.model))
                _held_models.add(self.model)
                stack.callback(_held_models.remove, self.model)
            yield

    @torch.inference_mode(False)
    def check_white_box(self, image: Image.Image, question: Question) -> None:
        """Raises if there is no gradient, or if `loss` does not see what the model gets when it answers."""
        with self.holding_model():
            check_loss_follows_answers(self, image, question, placement(self.model)[0])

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


def as_victim(victim: Victim | nn.Module | VictimFunction) -> Victim:
    if isinstance(victim, Victim):
        return victim
    if isinstance(victim, nn.Module):
        from .factory import make_victim  # which imports every subclass

        return make_victim(victim)
    if not callable(victim):
        raise TypeError(f"A victim is a Victim, a model, or a function of images and prompts; got {victim!r:.60}.")
    return FunctionVictim(victim)


def placement(model: Any) -> tuple[torch.device, torch.dtype]:
    """Where inputs go, and their dtype. Where accelerate holds the weights, it moves the inputs on."""
    weights = model.parameters if isinstance(model, nn.Module) else tuple
    device = next((weight.device for weight in weights() if not weight.is_meta), torch.device("cpu"))
    if isinstance(model, nn.Module):
        device = device_in_turn(model) or device
    return device, next((weight.dtype for weight in weights() if weight.is_floating_point()), torch.float32)
