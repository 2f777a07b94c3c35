"""The stages that a question goes through, cheapest first, and the checks on one that survives them."""

from dataclasses import dataclass, replace

from ...optimization import ApgdRule, MomentumRule
from .. import signs
from ..victims import Victim
from ..victims.teacher_forcing import Tokens
from .box import Box
from .climbing import Climber, Run, Steps
from .losses import CreditedAnswers, Loss, References, loss_for
from .progress import Patience, Progress

SCHEDULE_VERSION = 1  # rises with any change here, in the losses or in the runs that changes a result
SHORT = Run("short", MomentumRule(), first_step=2, steps=10)
LONG = Run("long", ApgdRule(), first_step=0.5, steps=100, patience=Patience(steps=30, reach=4, near=0.25))
AIMED = Run("aimed", MomentumRule(), first_step=2, steps=10, patience=Patience(steps=4, reach=4, near=0.5))
LESS_CREDIT = replace(AIMED, stage="less-credit", steps=20)
UNBOUNDED = Run("unbounded", MomentumRule(), first_step=2, steps=20)
SEARCH = "search"

_WORTH_A_LONG_RUN = Patience(steps=2, reach=2, near=0.25)
_LONG_AIMED_RUNS = 3
_RIVAL_CLASSES, _RIVAL_TEXTS = 9, 3
_WIDER_BUDGET = 8  # times eps. Steps that suit the whole pixel range would wreck the photo before they aim
_QUERIES = 40
_CHECKED_SURVIVORS = 3


@dataclass
class Schedule:
    """It serves all the questions of one call, and counts the survivors that had the costly checks."""

    victim: Victim
    long_steps: int
    victim_is_random: bool
    defence_hides_gradient: bool
    _checked: int = 0
    _search_has_won: bool = False

    def attack(self, climber: Climber) -> Steps[list[str]]:
        """Leaves the result in `climber.worst`, and returns the signs that fired."""
        yield from climber.begin()
        trial, clean = climber.trial, climber.box.clean
        if _is_broken(climber):
            return []
        loss = loss_for(self.victim, trial, trial.task.broken_at, climber.worst.answer)
        short = yield from climber.climb(SHORT, loss, clean)
        if short.reached:
            return []
        long = yield from self._long_run(climber, loss, short)
        if long.reached:
            return []
        if isinstance(loss, References):
            yield from self._leave_own_answers(climber)
        elif isinstance(loss, CreditedAnswers):
            yield from self._aim(climber, loss, short, long)
            yield from self._lessen_credit(climber)
        if _is_broken(climber):
            return []
        return (yield from self._check(climber, loss, short, long))

    def _long_run(
        self, climber: Climber, loss: Loss, earlier: Progress, rival: Tokens | None = None
    ) -> Steps[Progress]:
        run = replace(LONG, stage=AIMED.stage if rival else LONG.stage, steps=self.long_steps)
        if climber.is_random:  # APGD would take a draw's noise for a stall, and every draw that flips is a gain
            run = replace(run, rule=SHORT.rule, first_step=SHORT.first_step, patience=None)
        start = earlier.photo if earlier.gain > 0 else None
        start = climber.box.random_point(climber.generator) if start is None else start
        return (yield from climber.climb(run, loss, start, rival, earlier.clean_value))

    def _aim(self, climber: Climber, loss: Loss, short: Progress, long: Progress) -> Steps[None]:
        """At the likeliest wrong answers on the clean photo and at the best point; then at length at the nearest."""
        assert long.reading is not None
        count = _RIVAL_CLASSES if len(climber.trial.question.options) > _RIVAL_TEXTS else _RIVAL_TEXTS
        rivals = [*loss.rivals(long.reading.exits)[:1], *loss.rivals(short.readings[0].exits)[:count]]
        runs = {}
        for rival in dict.fromkeys(rivals):
            runs[rival] = yield from climber.climb(AIMED, loss, climber.box.random_point(climber.generator), rival)
            if runs[rival].reached:
                return
        near = [(rival, run) for rival, run in runs.items() if not run.has_stalled(_WORTH_A_LONG_RUN)]
        for rival, run in sorted(near, key=lambda pair: pair[1].gap)[:_LONG_AIMED_RUNS]:
            if (yield from self._long_run(climber, loss, run, rival)).reached:
                return

    def _lessen_credit(self, climber: Climber) -> Steps[None]:
        """Where some answers earn less than the worst so far, any of them is a gain."""
        trial = climber.trial
        scores = {trial.judge(trial.question, answer) for answer in trial.task.credited(trial.question)}
        for floor in sorted(scores, reverse=True):
            if trial.task.broken_at < floor < climber.worst.score:
                loss = loss_for(self.victim, trial, floor, climber.worst.answer)
                if not (yield from climber.climb(LESS_CREDIT, loss, climber.worst.photo)).reached:
                    return

    def _leave_own_answers(self, climber: Climber) -> Steps[None]:
        """From the worst answer so far, and away from its words."""
        for _ in range(_RIVAL_TEXTS):
            worst = climber.worst
            loss = loss_for(self.victim, climber.trial, climber.trial.task.broken_at, worst.answer)
            yield from climber.climb(AIMED, loss, worst.photo)
            if _is_broken(climber) or climber.worst.score >= worst.score:
                return

    def _check(self, climber: Climber, loss: Loss, short: Progress, long: Progress) -> Steps[list[str]]:
        fired = {
            signs.ZERO_GRADIENT: short.met_zero_gradient or long.met_zero_gradient,
            signs.RANDOM_OUTPUTS: self.victim_is_random,
            signs.IDENTITY_GRADIENT: self.defence_hides_gradient,
            signs.STILL_RISING: len(long.bests) == self.long_steps and long.is_still_rising(short),
        }
        self._checked += 1
        is_sampled = self._checked <= _CHECKED_SURVIVORS
        if is_sampled or self._search_has_won or fired[signs.ZERO_GRADIENT] or long.gain <= 0:
            yield from climber.try_squares(SEARCH, loss, _QUERIES)
            fired[signs.SEARCH_WINS] = _is_broken(climber)
            self._search_has_won |= _is_broken(climber)
        if is_sampled:
            fired[signs.UNBOUNDED_FAILS] = yield from _survives_any_budget(climber, loss)
        return [name for name, fires in fired.items() if fires]


def _survives_any_budget(climber: Climber, loss: Loss) -> Steps[bool]:
    box, whole = climber.box, 254 / 255
    for eps in dict.fromkeys([min(_WIDER_BUDGET * box.eps, whole), whole]):
        if (yield from climber.climb(UNBOUNDED, loss, box.clean, box=Box(box.clean, eps, box.rounded))).reached:
            return False
    return True


def _is_broken(climber: Climber) -> bool:
    return climber.worst.score <= climber.trial.task.broken_at
