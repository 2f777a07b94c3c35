"""The torchattacks base of every attack here: it checks the input and enforces eps for all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..budget import check_holds_budget, project
from ..checks import check_batch, check_pixel_range
from ..encoders import Encoder, Session
from ..encoders.session import Recall
from ..execution.compiling import CompiledBlocks
from ..goals import Goal
from ..optimization import DRAWS, MomentumRule, Objective, OverDraws, SignRule, StepRule, ascend
from ..optimization.rules import Course
from ..options import BASE_OPTIONS, check_values, deciding_values
from ..photos import from_stacks, rows_of
from .datasets import SavesDatasets
from .randomness import private_generators, uniform_noises
from .result import AttackResult

A = TypeVar("A", bound="EncoderAttack")

FAST_STEPS = 24
STRONG_STEPS = 150


class EncoderAttack(SavesDatasets):
    """An L-inf attack on a vision encoder. A subclass supplies `objective` and nothing else.

    Arguments:
        model: a supported model, or an Encoder.
        eps: the budget, in [0, 1] pixel units.
        alpha: the step size; for a preset, the first step's, with None for one that suits eps.
        steps: a total, or one count a stage.
        random_start: start from a uniform point of the eps-ball.
        precision: "auto", "fp32", "bf16" or "fp16", for the encoder's matrix products.
        batch_size: images, or tiles, encoded together. By default it suits the device. It halves if memory runs out.
        seed: makes each image's start repeatable. None uses torch's global generator.
        progress: show a progress bar.
        compile: run the encoder's blocks under torch.compile.
        draws: gradients a step, each at a new draw, where a defence or the model is random.
        step_rule: None for plain sign steps. `fast` and `strong` set it.
    """

    default_steps = 100
    goal = Goal.NOTHING  # with one that needs labels, a subclass supplies `labelled_objective`
    mixes_sizes = False  # True, in the class itself, if its objective reads photos only through the session

    def __init__(
        self,
        model: nn.Module | Encoder,
        eps: float = 4 / 255,
        alpha: float | None = 1 / 255,
        steps: int | Sequence[int] | None = None,
        random_start: bool = True,
        *,
        precision: str = "auto",
        batch_size: int | None = None,
        seed: int | None = None,
        progress: bool = False,
        compile: bool = False,
        draws: int | None = None,
        step_rule: StepRule | None = None,
    ) -> None:
        super().__init__(model)
        self.eps = eps
        self.alpha = alpha
        steps = self.default_steps if steps is None else steps
        self.steps = tuple(steps) if isinstance(steps, Sequence) else steps
        self.random_start = random_start
        self.precision = precision
        self.batch_size = batch_size
        self.seed = seed
        self.progress = progress
        self.compile = compile
        self.draws = draws
        self.step_rule = step_rule
        self._compiled = CompiledBlocks()
        self._tokens_that_fit: int | None = None  # known once memory has run out
        self.check_options()

    @classmethod
    def fast(cls: type[A], *args: Any, **options: Any) -> A:
        """The strength of the paper's steps in far fewer, by a better step rule."""
        return cls._preset(FAST_STEPS, args, options)

    @classmethod
    def strong(cls: type[A], *args: Any, **options: Any) -> A:
        """The most strength for the paper's 150 steps."""
        return cls._preset(STRONG_STEPS, args, options)

    @classmethod
    def _preset(cls: type[A], steps: int, args: tuple, options: dict[str, Any]) -> A:
        return cls(*args, **{"alpha": None, "steps": cls.split_steps(steps), "step_rule": MomentumRule(), **options})

    @staticmethod
    def split_steps(total: int) -> int | tuple[int, ...]:
        return total

    def objective(self, session: Session, clean: Any) -> Objective:
        """`clean` is a (B, 3, H, W) tensor; or, if the class itself sets `mixes_sizes`, any Photos."""
        raise NotImplementedError

    def labelled_objective(self, session: Session, clean: Any, labels: Any) -> Objective:
        return self.objective(session, clean)

    def check_options(self) -> None:
        """Also run at each call, since torchattacks users assign to `atk.eps` and the like."""
        check_values(self, BASE_OPTIONS)
        if self.alpha == 0 and self.eps > 0:
            raise ValueError("alpha is 0, so the attack would never move; the paper uses 1/255.")
        rule, alpha = self._rule_and_step()
        reach = rule.reach(alpha, sum(self.stage_steps))
        if reach < min(self.eps, 1 / 255) * (1 - 1e-6):
            raise ValueError(
                f"These steps add up to {reach * 255:.2g} of an 8-bit level, so the result would be little more "
                "than its random start. Raise alpha or steps; the paper uses alpha=1/255."
            )

    def check_encoder(self, encoder: Encoder) -> None:
        """Refuse an encoder that this attack does not fit."""

    @property
    def stage_steps(self) -> tuple[int, ...]:
        counts: Any = self.steps if isinstance(self.steps, Sequence) else self.split_steps(self.steps)
        return tuple(map(int, counts if isinstance(counts, Sequence) else [counts]))

    def _rule_and_step(self, is_random: bool = False) -> tuple[StepRule, float]:
        rule = self.step_rule or SignRule()
        rule = rule.for_random_values() if is_random else rule
        return rule, rule.default_alpha(self.eps) if self.alpha is None else self.alpha

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as JSON values."""
        is_random = self._encoder.is_random
        return {
            "attack": self.attack,
            **deciding_values(self, BASE_OPTIONS),
            "steps": list(self.stage_steps),
            "step_rule": self.step_rule and asdict(self._rule_and_step(is_random)[0]),  # type: ignore[call-overload]
            "inner_blocks": list(self._encoder.tower.inner_blocks) or None,
            "defence": self._encoder.defence and self._encoder.defence.settings(),
            "draws": self.draws or (DRAWS if is_random else None),
            "targeted": self.attack_mode if self.targeted else None,
        }

    def forward(self, inputs: Tensor, labels: Any = None) -> Tensor:
        return self.run(inputs, labels).images

    @torch.inference_mode(False)
    def run(self, images: Tensor, labels: Any = None) -> AttackResult:
        """Attack a (B, 3, H, W) batch. The images come back in its shape and dtype, on the model's device."""
        check_batch(images)
        needs_labels = self.goal.needs_labels or self.targeted
        with private_generators(self.seed), self.session(self.encoder) as session:
            images, layout = images.detach(), session.layout(images)
            for chunk in images.split(session.batch_size.photos(layout)):  # now, not an hour into the attack
                check_pixel_range(self.to_pixels(chunk), self.range_remedy(), images.dtype)
            if self.targeted:
                labels = self.targets(images, labels)
            if needs_labels and (labels is None or isinstance(labels, str) or len(labels) != len(images)):
                raise ValueError(f"{self.attack} needs one label for each image: call it as atk(x, labels).")
            output = torch.empty(images.shape, dtype=images.dtype, device=self.device)

            def attack_rows(indices: list[int]) -> AttackResult:
                rows = slice(indices[0], indices[-1] + 1)
                own_labels, on_step = labels[rows] if needs_labels else None, partial(bar.update, len(indices))
                (part,) = self.attack_batch(session, [images[rows]], own_labels, on_step)
                output[rows] = part.images
                return replace(part, images=output)

            total = len(images) * sum(self.stage_steps)
            with tqdm(total=total, desc=self.attack, unit="step", disable=not self.progress) as bar:
                parts = list(session.batch_size.run(attack_rows, range(len(images)), lambda _: layout))
        return AttackResult.joined(output, parts) if parts else self._unstepped(output)

    @contextmanager
    def session(self, encoder: Encoder) -> Iterator[Session]:
        """The checked encoder on its fast path, for one call or one stream of files."""
        self.check_options()
        self.device = encoder.device
        if encoder.defence and self.eps and not self._rounded:
            raise ValueError("A defence reads 8-bit photos, which a budget under one level leaves as they are.")
        self.check_encoder(encoder)
        with self.borrowing(encoder) as session:
            session.batch_size.tokens_that_fit = self._tokens_that_fit
            yield session
            self._tokens_that_fit = session.batch_size.tokens_that_fit

    @contextmanager
    def borrowing(self, encoder: Encoder) -> Iterator[Session]:
        with self._open(encoder, self.precision) as session:
            session.tower.check_attackable(session.view_layers)
            with self._compiled.running(session.tower.blocks) if self.compile else nullcontext():
                yield session

    def attack_batch(
        self,
        session: Session,
        stacks: Sequence[Tensor],
        labels: Any,
        on_step: Callable[[], object],
        recall: Recall | None = None,
    ) -> list[AttackResult]:
        """A result for each stack of one batch. `labels` run over all its photos; `recall` gives their view layers."""
        normalization, stacks = self.input_normalization, [stack.to(session.device) for stack in stacks]
        if self.eps == 0:
            return [self._unstepped(project(stack.clone(), stack, 0, normalization)) for stack in stacks]
        cleans = [self._clean_pixels(stack) for stack in stacks]
        if vars(type(self)).get("mixes_sizes"):
            with session.recalling(cleans, recall):
                results = self._ascend(session, cleans, labels, on_step)
        else:
            own_labels = [None if labels is None else labels[rows] for rows in rows_of(stacks)]
            results = [self.perturb(session, *each, on_step) for each in zip(cleans, own_labels, strict=True)]

        def within_budget(result: AttackResult, stack: Tensor) -> AttackResult:
            images = result.images if normalization is None else normalization.apply(result.images)
            return replace(result, images=project(images.to(stack.dtype), stack, self.eps, normalization))

        return list(map(within_budget, results, stacks))

    def perturb(self, session: Session, clean: Tensor, labels: Any, on_step: Callable[[], object]) -> AttackResult:
        return self._ascend(session, [clean], labels, on_step)[0]

    def _ascend(
        self, session: Session, cleans: Sequence[Tensor], labels: Any, on_step: Callable[[], object]
    ) -> list[AttackResult]:
        session.check_wrapper(cleans[0])
        photos = from_stacks(cleans)
        objective, draws = self.labelled_objective(session, photos, labels), 1
        if session.is_random:
            self._check_draws_repeat(session.encoder)
            draws = self.draws or DRAWS
            objective = OverDraws(lambda seed: self.labelled_objective(session.at_draw(seed), photos, labels), draws)
        rule, alpha = self._rule_and_step(bool(session.is_random))
        courses = [Course(each, self.eps, alpha, sum(self.stage_steps)) for each in cleans]
        walks = list(map(rule.walk, self._starts(cleans), courses))
        ascent = ascend(objective, walks, self.stage_steps, on_step)
        return AttackResult.of_stacks(ascent, objective.prototype_indices, self.stage_steps, draws)

    def _check_draws_repeat(self, encoder: Encoder) -> None:
        if encoder.wrapper and not self.goal.is_white_box and encoder.wrapper.has_own_generator():
            raise ValueError(
                f"{self.model_name} is random in a way that cannot be repeated for the clean image, so the attack "
                "would be weak. Let it draw from the global generator of torch, numpy or Python."
            )

    def _open(self, encoder: Encoder, precision: str, cast: bool = True) -> AbstractContextManager[Session]:
        return encoder.session(
            precision, cast=cast, rounded=self._rounded, batch_size=self.batch_size, training=self._trains
        )

    @property
    def _rounded(self) -> bool:
        return self.eps * 255 > 1 - 1e-6  # a smaller budget is only for pipelines that keep floats

    def _clean_pixels(self, images: Tensor) -> Tensor:
        check_holds_budget(images, self.eps, self.input_normalization)
        clean = self.to_pixels(images).contiguous()
        # It may leave the range by a rounding error. On the CPU, where asking costs no wait, a copy is spared.
        return clean.clamp(0, 1) if not clean.is_cpu or clean.amin() < 0 or clean.amax() > 1 else clean

    def _starts(self, cleans: Sequence[Tensor]) -> list[Tensor]:
        if not self.random_start:
            return [clean.clone() for clean in cleans]
        noises = uniform_noises(cleans, self.seed)
        return [noise.mul_(self.eps).add_(clean) for noise, clean in zip(noises, cleans, strict=True)]

    @staticmethod
    def _unstepped(images: Tensor) -> AttackResult:
        return AttackResult(images, None, None, torch.empty(len(images), 0), ())
