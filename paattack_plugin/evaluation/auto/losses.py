"""What the attack maximises for one question, as a function of the logits that the victim gives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..tasks import Detection
from ..victims import LocalVictim, Victim
from ..victims.teacher_forcing import Tokens, spellings
from .trials import Trial

_FOLLOWED_ANSWERS = 3  # each costs a pass of the language model
_REFERENCES = 4
_LISTED_EXITS = 16
# A model trained with label smoothing spreads most of the rest thinly over tokens that can never lead.
_RAISED_EXITS = 3
_GOING_ON = ", as the picture shows"


@dataclass(frozen=True)
class Reading:
    value: Tensor  # a scalar, to be maximised
    lead: float | None = None  # of the best wrong token over the best credited one, where greedy decoding goes
    exit: Tokens | None = None  # where greedy decoding leaves the credited answers, if it does
    exits: tuple[Tokens, ...] = ()  # the likeliest ways to leave them


class Loss:
    """The victim's own `loss`. It says nothing of how near the question is to breaking."""

    def __init__(self, victim: Victim, trial: Trial, floor: float) -> None:
        self.victim, self.trial = victim, trial
        self.floor = floor  # the score to reach
        self.starts: list[Tokens] = []  # of the answers whose logits `read` needs

    def read(self, photo: Tensor, logits: list[Tensor], rival: Tokens | None) -> Reading:
        return Reading(self.victim.loss(photo, [self.trial.question]).float())

    def learn(self, answer: str, exit: Tokens | None = None) -> bool:
        """Takes note of a real answer that still earns credit. True if the loss has changed."""
        return False

    def rivals(self, exits: tuple[Tokens, ...]) -> list[Tokens]:
        """Those that begin a wrong answer."""
        return []


class References(Loss):
    """For scores with degrees: the mean cross-entropy, per token, of the references and of the victim's own answer."""

    victim: LocalVictim

    def __init__(self, victim: LocalVictim, trial: Trial, floor: float, answer: str) -> None:
        super().__init__(victim, trial, floor)
        texts = dict.fromkeys([answer, *trial.task.credited(trial.question)[:_REFERENCES]])
        found = (victim.answer_tokens(trial.question, text.strip(), ends=False)[0] for text in texts)
        self._answers = [tokens[: trial.task.max_new_tokens] for tokens in found if tokens]
        self.starts = [tokens[:-1] for tokens in self._answers]

    def read(self, photo: Tensor, logits: list[Tensor], rival: Tokens | None) -> Reading:
        pairs = zip(logits, self._answers, strict=True)
        likelihoods = [rows.float().log_softmax(1)[range(len(rows)), list(tokens)].mean() for rows, tokens in pairs]
        return Reading(-torch.stack(likelihoods).mean())


class CreditedAnswers(Loss):
    """The log-odds of the likeliest wrong answers, or of one rival, against all that score above the floor.

    Those form a tree of tokens, and a wrong answer is an exit from it. A branch is followed once the victim takes
    it. Until then all of its probability counts as credited, so a question needs one pass however many it has.
    """

    victim: LocalVictim

    def __init__(self, victim: LocalVictim, trial: Trial, floor: float, answer: str) -> None:
        super().__init__(victim, trial, floor)
        self._leaves: dict[Tokens, None] = {}  # whatever follows one of these is credited
        for text in (answer, *trial.task.credited(trial.question)):
            self._cover(text.strip())
        if not self._leaves:
            raise ValueError(f"The answer {answer!r} about {trial.name} earns credit, but has no tokens to attack.")
        self._follow(())

    def learn(self, answer: str, exit: Tokens | None = None) -> bool:
        count = len(self._leaves)
        self._cover(answer)
        if exit is not None and not any(leaf[: len(exit)] == exit for leaf in self._leaves):
            self._leaves[exit] = None  # the victim spells these words with other tokens than its tokenizer does
        return len(self._leaves) > count

    def rivals(self, exits: tuple[Tokens, ...]) -> list[Tokens]:
        return [exit for exit in exits if not self._earns(self.victim.answer_text(self.trial.question, exit))]

    def read(self, photo: Tensor, logits: list[Tensor], rival: Tokens | None) -> Reading:
        following: dict[Tokens, Tensor] = {}  # for each node, the log-probability of it and any next token
        for start, rows in zip(self.starts, logits, strict=True):
            for depth, row in enumerate(rows.float().log_softmax(1)):
                if (node := start[:depth]) in self._leaves:
                    break
                following.setdefault(node, row + following[node[:-1]][node[-1]] if node else row)
        children = {node: self._children(node) for node in following}
        right = [following[n][token] for n in following for token in children[n] if (*n, token) not in following]
        exits = {n: row.index_fill(0, row.new_tensor(children[n]).long(), -torch.inf) for n, row in following.items()}
        every_exit, nodes = torch.stack(list(exits.values())), list(exits)
        aimed = rival is not None and rival[:-1] in exits and rival[-1] not in children[rival[:-1]]
        top = every_exit.flatten().topk(min(_LISTED_EXITS, int(every_exit.isfinite().sum())))
        wrong = exits[rival[:-1]][rival[-1]] if rival and aimed else top.values[:_RAISED_EXITS].logsumexp(0)
        places = (divmod(index, every_exit.shape[1]) for index in top.indices.tolist())
        listed = tuple((*nodes[node], token) for node, token in places)
        return Reading(wrong - torch.stack(right).logsumexp(0), *self._greedy(following, exits), listed)

    def _greedy(self, following: dict[Tokens, Tensor], exits: dict[Tokens, Tensor]) -> tuple[float, Tokens | None]:
        node: Tokens = ()
        lead, exit = -torch.inf, None
        while node in following:
            children, (wrong, token) = self._children(node), exits[node].detach().max(0)
            right, place = following[node].detach()[children].max(0)
            lead = max(lead, float(wrong - right))
            if exit is None and lead > 0:
                exit = (*node, int(token))
            node = (*node, children[int(place)])
        if node not in self._leaves:
            self._follow(node)
        return lead, exit

    def _children(self, node: Tokens) -> list[int]:
        depth = len(node)
        return sorted({leaf[depth] for leaf in self._leaves if len(leaf) > depth and leaf[:depth] == node})

    def _follow(self, node: Tokens) -> None:
        start = next(leaf for leaf in self._leaves if leaf[: len(node)] == node)[:-1]
        others = [each for each in self.starts if start[: len(each)] != each]
        self.starts = [*others, start][-_FOLLOWED_ANSWERS:]

    def _cover(self, answer: str) -> None:
        """An answer is cut where nothing that follows matters. Otherwise it must end: "red and white" is not "red"."""
        if not answer or not self._earns(answer):
            return
        words, question = answer.split(" "), self.trial.question
        openings = (" ".join(words[:count]) for count in range(1, len(words) + 1))
        enough = next((text for text in openings if self._earns(text) and self._earns(text + _GOING_ON)), None)
        for text in filter(self._earns, spellings(question, enough or answer)):
            for tokens in filter(None, self.victim.answer_tokens(question, text, ends=enough is None)):
                self._leaves[tokens[: self.trial.task.max_new_tokens]] = None

    def _earns(self, answer: str) -> bool:
        return self.trial.judge(self.trial.question, answer) > self.floor


def has_degrees(trial: Trial) -> bool:
    """Whether any number of answers earn some credit, as captions and boxes do."""
    return isinstance(trial.task, Detection) or trial.task.is_right(trial.question, "") is None


def loss_for(victim: Victim, trial: Trial, floor: float, answer: str) -> Loss:
    """`answer` is the victim's latest, which scores above `floor`."""
    if not (isinstance(victim, LocalVictim) and victim.gives_logits):
        return Loss(victim, trial, floor)
    return (References if has_degrees(trial) else CreditedAnswers)(victim, trial, floor, answer)
