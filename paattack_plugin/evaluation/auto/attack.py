"""The attack's options, and its two ways in: questions with their photos, and tensors."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torchattacks.attack import Attack
from torchvision.transforms import Normalize
from tqdm.auto import tqdm

from ...budget import check_holds_budget, project
from ...checks import check_batch, check_count, check_pixel_range, whole_levels
from ...defences import Defence, DefenceSpec, drawn, uses_randomness
from ...encoders import Encoder
from ...files import name_hash
from ...goals import Goal
from ...images import content_hash, nearest_levels, to_pillow, to_tensor
from ...options import RUN_OPTIONS, check_values
from ...preprocessing.normalization import Normalization
from ...preprocessing.rounding import keeping_floats
from ..signs import SIGNS, ZERO_GRADIENT
from ..victims import ClassifierVictim, LocalVictim, Victim, ZeroShotVictim, as_victim, make_victim
from ..victims.base import placement
from ..victims.classifiers import is_classifier
from .batches import Place, serve
from .box import Box
from .climbing import Climber
from .passes import Passes
from .stages import AIMED, LONG, SCHEDULE_VERSION, SHORT, Schedule
from .tensors import class_indices, class_trials, question_trials
from .trials import SURVIVED, Outcome, Trial

# The lead, in logits, that a break needs. Other batches and kernels move a logit by less.
_MARGINS = {"fp32": 0.02, "fp16": 0.1, "bf16": 0.25}
_CLASSIFIERS = (ClassifierVictim, ZeroShotVictim)


class WhiteBoxAuto(Attack):
    """Attacks each question until the victim's real answer is wrong, or it has survived every stage.

    Call it as `atk(x, labels)`, with a class index or a question for each image; see docs/white-box.md.

    Arguments:
        victim: a Victim, or a model or Encoder to make one from.
        eps: the budget, in [0, 1] pixel units.
        defence: what stands before the victim. By default an Encoder's own.
        seed: makes each question's random starts and draws repeatable. None uses torch's global generator.
        precision: "auto", "fp32", "bf16" or "fp16", for an fp32 model's gradients. A 16-bit model runs as it is.
        batch_size: questions attacked together. By default it suits the device. It halves if memory runs out.
        steps: the length of the long run.
        progress: show a progress bar.
    """

    goal = Goal.EACH_QUESTION

    def __init__(
        self,
        victim: Victim | nn.Module | Encoder,
        eps: float = 4 / 255,
        *,
        defence: DefenceSpec = None,
        seed: int | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        steps: int | Sequence[int] | None = None,
        progress: bool = False,
    ) -> None:
        self._take(victim)
        super().__init__(type(self).__name__, self._model)
        self.eps = eps
        self.defence = Defence.of(victim.defence if defence is None and isinstance(victim, Encoder) else defence)
        self.seed = seed
        self.precision = precision
        self.batch_size = batch_size
        self.steps = LONG.steps if steps is None else steps
        self.progress = progress
        self.check_options()

    def _take(self, given: Any) -> None:
        self.victim = _victim_of(given) if isinstance(given, Encoder) else as_victim(given)
        self._preprocesses = isinstance(given, Victim) or (isinstance(given, Encoder) and given.always_preprocesses)
        model = given if isinstance(given, nn.Module) else getattr(given, "model", None)
        self._model = model if isinstance(model, nn.Module) else nn.Linear(1, 1)  # torchattacks needs one

    def set_model(self, model: Any) -> None:
        if model is not self._model:
            self._take(model)
        super().set_model(self._model)

    def check_options(self) -> None:
        """Also run at each call, since torchattacks users assign to `atk.eps` and the like."""
        self.set_model(self.model)
        self.defence = Defence.of(self.defence)
        check_values(self, ("eps", "steps", *RUN_OPTIONS))
        check_count("steps", self._long_steps)

    @property
    def _long_steps(self) -> int:
        return sum(self.steps) if isinstance(self.steps, Sequence) else self.steps

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as JSON values."""
        return {
            "attack": self.attack,
            "eps": self.eps,
            "steps": [SHORT.steps, self._long_steps, AIMED.steps],
            "schedule": SCHEDULE_VERSION,
            "precision": self.precision,
            "seed": self.seed,
            "defence": None if self.defence is None else self.defence.settings(),
        }

    def attack_questions(self, trials: Iterable[Trial]) -> Iterator[Outcome]:
        """Reads trials as places come free, and yields each as it leaves. The model is borrowed until the end."""
        self.check_options()
        whole_levels(self.eps)
        photos = ((trial, to_tensor(trial.image.convert("RGB"))[None]) for trial in trials)
        return (outcome for outcome, _ in self._attack(self.victim, photos, rounded=True))

    def __call__(self, inputs: Tensor, labels: Any = None) -> Tensor:
        # The base class's version leaves its normalisation flag and the model's modes wrong after an error.
        return self.forward(inputs, labels)

    @torch.inference_mode(False)
    def forward(self, inputs: Tensor, labels: Any = None) -> Tensor:
        """The images come back in the batch's shape and dtype, on the model's device."""
        self.check_options()
        check_batch(inputs)
        if not hasattr(labels, "__len__") or isinstance(labels, str) or len(labels) != len(inputs):
            raise ValueError(f"{self.attack} needs one label for each image: call it as atk(x, labels).")
        inputs = inputs.detach().to(placement(self.victim.model)[0]).clone()
        normalization = self._input_normalization
        clean = inputs.float() if normalization is None else normalization.undo(inputs.float())
        check_pixel_range(clean, "For a normalised batch, call atk.set_normalization_used(mean, std).", inputs.dtype)
        if self.eps == 0 or len(inputs) == 0:
            return inputs
        check_holds_budget(inputs, self.eps, normalization)
        clean, victim = clean.clamp(0, 1), self._tensor_victim()
        images = [to_pillow(levels) for levels in nearest_levels(clean)]
        if (indices := class_indices(labels)) is None:
            trials = question_trials(images, labels)
        elif isinstance(victim, ClassifierVictim):
            victim = victim.numbered(clean[:1])
            trials = class_trials(images, indices, tuple(victim.labels or ()))
        else:
            raise TypeError(f"{type(victim).__name__} has no classes of its own; give a Question for each image.")
        # Rounding would waste a part of any other budget.
        fits_files = all(torch.allclose(x * 255, (x * 255).round(), atol=1e-3) for x in (clean, torch.tensor(self.eps)))
        takes_floats = type(victim) in _CLASSIFIERS and self.defence is None
        rounded = not takes_floats or (fits_files and self.eps > 0.5 / 255)
        found = {}
        for outcome, photo in self._attack(victim, zip(trials, clean.split(1), strict=True), rounded):
            found[outcome.trial.name] = photo
            _announce_signs(outcome)
        output = torch.cat([found[trial.name] for trial in trials])
        output = output if normalization is None else normalization.apply(output)
        return project(output.to(inputs.dtype), inputs, self.eps, normalization)

    def get_logits(self, inputs: Tensor, labels: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        """For torchattacks' `save`."""
        if not isinstance(victim := self._tensor_victim(), ClassifierVictim):
            raise TypeError(f"{type(victim).__name__} gives no logits; save with verbose=False.")
        photos = inputs if self._input_normalization is None else self._input_normalization.undo(inputs)
        with keeping_floats():
            return victim.logits((photos if self.defence is None else self.defence(photos)).split(1))

    @staticmethod
    def to_type(inputs: Tensor, type: str) -> Tensor:
        """torchattacks' own truncates, which would pass the budget."""
        return nearest_levels(inputs) if type == "int" and inputs.is_floating_point() else Attack.to_type(inputs, type)

    @property
    def _input_normalization(self) -> Normalization | None:
        """Inside a MultiAttack, images arrive with their normalisation undone."""
        return Normalization.of(**self.normalization_used) if self._normalization_applied else None

    def _tensor_victim(self) -> Victim:
        """As in torchattacks, a tensor that the model takes is only normalised, and as the user has declared."""
        victim = self.victim
        if self._preprocesses or not isinstance(victim, LocalVictim):
            return victim
        if self.normalization_used and isinstance(victim, ClassifierVictim):
            victim = _normalising(self.model, victim.processor, Normalization.of(**self.normalization_used))
        victim = copy.copy(victim)
        victim.keep_size = False
        return victim

    def _attack(
        self, victim: Victim, photos: Iterator[tuple[Trial, Tensor]], rounded: bool
    ) -> Iterator[tuple[Outcome, Tensor]]:
        if (first := next(photos, None)) is None:
            return
        seed = int(torch.randint(2**62, ())) if self.seed is None else self.seed
        with victim.holding_model(), tqdm(desc=self.attack, unit="question", disable=not self.progress) as bar:
            victim.check_white_box(first[0].image, first[0].question)
            passes = Passes(victim, self.defence, self.precision, rounded)
            victim_is_random = _is_random(victim, first[0], first[1].to(passes.device))
            schedule = Schedule(
                victim, self._long_steps, victim_is_random, bool(self.defence and self.defence.hides_gradient)
            )
            is_random = schedule.victim_is_random or (self.defence is not None and self.defence.is_random)

            @torch.inference_mode(False)
            def place(trial: Trial, clean: Tensor) -> Place:
                question, box = trial.question, Box(clean.to(passes.device, copy=True), self.eps, rounded)
                key = name_hash(seed, content_hash(trial.image), question.prompt, question.references)
                generator = torch.Generator().manual_seed(int(key[:15], 16))
                climber = Climber(trial, box, generator, is_random, _MARGINS[passes.precision])
                return Place(climber, schedule.attack(climber))

            size = self.batch_size or _batch_size(victim, passes.device)
            for left in serve((place(*each) for each in chain([first], photos)), passes, size):
                bar.update()
                yield _outcome(left, passes.precision), left.climber.worst.photo


def _announce_signs(outcome: Outcome) -> None:
    """A tensor cannot carry them. A zero gradient is an error, as in every other attack."""
    for name in outcome.signs:
        if name == ZERO_GRADIENT:
            raise RuntimeError(f"{outcome.trial.name} was not really attacked. {SIGNS[name]}")
        warnings.warn(f"Check {name} fired, so the accuracy may be too high. {SIGNS[name]}", stacklevel=2)


def _outcome(place: Place, precision: str) -> Outcome:
    climber, worst = place.climber, place.climber.worst
    stage = worst.stage if worst.score <= climber.trial.task.broken_at else SURVIVED
    levels = nearest_levels(worst.photo[0]).cpu()
    return Outcome(climber.trial, levels, climber.gradients, stage, tuple(place.signs), precision, climber.seconds)


def _victim_of(encoder: Encoder) -> Victim:
    model, processor = encoder.model, encoder.processor
    try:
        is_its_own = (
            not is_classifier(model) or encoder.normalization == Encoder(model, processor=processor).normalization
        )
    except ValueError:  # the model does not say how it is normalised
        is_its_own = False
    return make_victim(model, processor) if is_its_own else _normalising(model, processor, encoder.normalization)


def _normalising(model: nn.Module, processor: Any, normalization: Normalization) -> ClassifierVictim:
    return ClassifierVictim(nn.Sequential(Normalize(normalization.mean, normalization.std), model), processor)


@torch.no_grad()
def _is_random(victim: Victim, trial: Trial, photo: Tensor) -> bool:
    """The outputs show a generator of the victim's own too, which no seed reaches."""

    def outputs(seed: int) -> Tensor:
        with drawn(seed):
            if isinstance(victim, LocalVictim) and victim.gives_logits:
                return victim.next_logits([photo], [trial.question], [[()]])[0][0]
            return victim.loss(photo, [trial.question])

    differs = not torch.allclose(outputs(0), outputs(1), rtol=1e-4, atol=1e-4, equal_nan=True)
    return differs or uses_randomness(lambda: victim.answer([trial.image], [trial.question], 1))


def _batch_size(victim: Victim, device: torch.device) -> int:
    small, large = (4, 8) if device.type == "cpu" else (8, 64)
    return large if isinstance(victim, _CLASSIFIERS) else small
