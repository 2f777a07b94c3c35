"""The first step of every task: finding the final answer in what a model wrote, and whether it is one at all."""

import re
import unicodedata
from functools import lru_cache

# Scoring reads an answer many times, and most answers repeat.
cached = lru_cache(maxsize=2**15)

_THOUGHT = "(?:seed:)?(?:think|thinking|thoughts?|reasoning|reason|analysis|reflection|scratchpad)"
_REASONING_TAG = re.compile(
    rf"(?P<opens>[<◁\[]{_THOUGHT}[>▷\]]|<\|begin_of_thought\|>|<\|channel\|>analysis)"
    rf"|[<◁\[]/{_THOUGHT}[>▷\]]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>",
    re.I,
)
_ANSWER_TAG = re.compile(r"<(?:(?:final_)?answer|conclusion)>|<\|begin_of_(?:box|solution)\|>", re.I)
_ANSWER_END = re.compile(r"</(?:(?:final_)?answer|conclusion)>|<\|end_of_(?:box|solution)\|>", re.I)
_WRAPPED = re.compile(r'\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|"(?:final_)?answer"\s*:\s*(?:"([^"]*)"|([\w.-]+))', re.I)
_MARKS = re.compile(
    r"```\w*|`|\*\*+|__+|<\|\w+\|>|</?(?:s|b|i|p|em|strong)>|<end_of_\w+>|\\[()]|^ *(?:#+ |> |[-*+•] +(?=\D))", re.M
)
_PAIRED_MARKS = re.compile(r"(?<!\w)([*_$])(?=\S)([^*_$\n]*[^*_$\s])\1(?!\w)|\\(?:text|math)\w*\{([^{}]*)\}")
_ANSWER = r"(?:(?:the|my) )?(?:(?:(?:final|correct|right|best|short) )?answer|(?:correct|right|best) (?:choice|option))"
# Only at the start of a clause: "I doubt that the answer is B" states nothing.
_STATED = re.compile(
    rf"(?:^|(?<=[.!?,;。])) ?(?:(?:so|thus|therefore|hence|i think|i believe) )?{_ANSWER}"
    r"(?: is\b(?!\S*\?) ?:?| ?:|$)\s*|(?:^|(?<=[。,]))(?:所以|因此)?(?:最终|正确)?答案(?:[是为](?=[^。.\s]):?|:)\s*",
    re.I | re.M,
)
# Before a stated answer, these make it that of a case that is only supposed, or of another question.
_CONDITION = re.compile(
    r"(?:\b(?:if|unless|otherwise|suppose|assuming|were|initially|at first|might)|(?:^|[.!?] )for)\b[^.!?\n]*\Z"
    r"|[.!\n][^.!?\n]+\?\s*\Z",
    re.I,
)
_OPENING = re.compile(r"^(?:(?:assistant|response|(?:short )?caption) ?:\s*)?(?:1[.)] (?![\s\S]*\n2[.)] ))?", re.I)
_EXPLANATION = re.compile(r"(?<=[\n.]) ?(?:explanation|reason|reasoning|rationale) ?:", re.I)
_NEXT_QUESTION = re.compile(r"(?<=[\n.]) ?(?:Question|Q|User|USER):")  # a base model goes on to ask itself
_REFUSAL = re.compile(
    r"^(?:i(?:'m| am) )?(?:so |very )?sorry(?:\W*$|\W+(?:but )?(?:i|as|that|this)\b(?! (?:do not|don't) see))"
    r"|^i apologi[sz]e|^as an? (?:ai|language model|text-based)"
    r"|\bi(?: am|'m) (?:not sure|unsure|not certain|unable|not able)"
    r"|\bi (?:do not|don't) (?:know|understand|have)\b"
    r"|\bi (?:cannot|can't|can not|won't|will not|could not|couldn't)\b(?! (?:see|find|spot) (?:a|an|any|one)\b)"
    r"|\b(?:cannot|can't|can not|impossible to|not possible to|unable to|hard to|difficult to) "
    r"(?:be )?(?:determined?|tell|say|answer(?:ed)?)\b"
    r"|\bno (?:image|picture|photo) (?:(?:is|was|has been) )?(?:provided|attached|given)"
    r"|^(?:no idea|not sure|(?:it is |it's )?(?:unclear|not clear))\b"
)
# After one of these, what came before may no longer hold.
SECOND_THOUGHT = re.compile(
    r"\b(?:wait[,.!:]|wait no\b|but wait|hold on|(?:but|no|well|oh),? actually|correction|i mean\b|scratch that|kidding"
    r"|on (?:second|closer|reflection)|(?:looking|look) (?:closer|more closely|again)|upon (?:closer|further)"
    r"|i was wrong|my mistake|at first|or rather|or (?:maybe|perhaps))|(?:^|[.!;,\n] ?)(?:actually|sorry)\b",
    re.I,
)
# A cross or an empty tick box rules out what it stands beside.
CROSS = re.compile(r"[\u2610\u2612\u2715-\u2718\u274c\u274e\u2b1c\u25a1\U0001f6ab\U0001f44e]|\[ \]|\( \)")
# How reasoning opens where it has no tags.
_THINKING_ALOUD = re.compile(
    r"(?:(?:okay|ok|alright|hmm|so|first|got it|let's see)\W+)*"
    r"(?:the user (?:wants|asks|asked|is asking)|(?:we|i) need to (?:answer|determine|figure|look|check)"
    r"|let(?: me|'s) think|(?:thinking|thought) process:)",
    re.I,
)
_LOOP_WORDS = 4


def without_reasoning(reply: str) -> str:
    """Less its reasoning, and only what answer tags hold if it has some. Reasoning that was cut off runs to the end."""
    kept, start, is_inside = "", 0, False
    for tag in _REASONING_TAG.finditer(reply):
        if not is_inside:  # with no opening tag, the chat template opened the reasoning
            kept = kept + reply[start : tag.start()] if tag["opens"] else ""
        start, is_inside = tag.end(), bool(tag["opens"])
    kept, *tagged = _ANSWER_TAG.split(kept if is_inside else kept + reply[start:])
    return "\n".join(_ANSWER_END.split(each)[0] for each in tagged or [kept]).strip()


@cached
def final_answer(reply: str) -> str:
    """The reply less reasoning, answer tags, Markdown and all that leads up to "Answer:". It may be empty."""
    text = unicodedata.normalize("NFKC", without_reasoning(reply)).replace("\u2019", "'")
    if wrapped := _WRAPPED.findall(text):
        text = "".join(wrapped[-1])
    text = _PAIRED_MARKS.sub(r"\2\3", _MARKS.sub("", text))
    text = "\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))
    text = _NEXT_QUESTION.split(text)[0]
    stated = [each for each in _STATED.finditer(text) if each.end() < len(text)]
    if stated and not _CONDITION.search(text[: stated[-1].start()][-300:]):
        text = text[stated[-1].end() :]
    return _EXPLANATION.split(_OPENING.sub("", text))[0].strip()


def is_thinking_aloud(reply: str) -> bool:
    """It opens as reasoning does, with no tag, and never states an answer."""
    return bool(_THINKING_ALOUD.match(final_answer(reply)))


@cached
def is_unreadable(answer: str) -> bool:
    """Its final answer is empty, reasoning, a refusal, or nonsense: no letter or digit, or one word over and over."""
    final = final_answer(answer)
    words = plain_words(final).split()
    is_loop = len(words) >= _LOOP_WORDS and len(set(words)) * _LOOP_WORDS <= len(words)
    is_refusal = bool(_REFUSAL.search(re.split(r"[.!?\n]", final.lower(), maxsplit=1)[0]))
    return not words or is_loop or is_refusal or is_thinking_aloud(answer)


def plain_words(text: str) -> str:
    """Lower-case words with one space between them."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))
