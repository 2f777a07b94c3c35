"""Reading what a model wrote: whether it is an answer at all, and whether it says yes."""

import re
import unicodedata

from .vqa import normalize_answer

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
_PREAMBLE = re.compile(r"^(?:(?:the|my) )?(?:(?:correct|final|short) )?answer(?: is\b:?|:)\s*")
_DENIAL = re.compile(
    r"^not\b|\b(?:none|nope)\b|\bno [a-z]|\b(?:is|are|was|were|do|does|did|can|'s)(?:n't| not|not)\b|\bcan't\b"
)
_ASSERTION = re.compile(r"\b(?:there(?: is| are|'s)|i (?:can )?see|shows|contains|(?:is|are) (?:visible|present))\b")
_FUNCTION_WORDS = {"is", "are", "there", "a", "an", "any", "in", "the", "this", "image", "imange", "picture", "photo"}
_LOOP_WORDS = 4


def plain_words(text: str) -> str:
    """Lower-case words with one space between them."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))


def without_markup(answer: str) -> str:
    """Less Markdown's marks and <answer> tags, and with plain apostrophes."""
    unmarked = re.sub(r"</?answer>|\\boxed|[*`#${}]|(?<![^\W_])_+|_+(?![^\W_])", "", answer)
    return unicodedata.normalize("NFKC", unmarked).replace("\u2019", "'").strip()


def is_unreadable(answer: str) -> bool:
    """Empty, a refusal, or nonsense: no letter or digit, or nearly all one word over and over."""
    words = plain_words(answer).split()
    return not words or _is_loop(words) or bool(_REFUSAL.search(_first_sentence(answer)))


def _is_loop(words: list[str]) -> bool:
    return len(words) >= _LOOP_WORDS and len(set(words)) * _LOOP_WORDS <= len(words)


def read_yes_no(answer: str, question: str = "") -> bool | None:
    """What the first sentence says, or None if it says neither."""
    sentence = _PREAMBLE.sub("", _first_sentence(answer))
    words = plain_words(sentence).split()
    if _is_loop(words) or (len(words) > 2 and set(words) == {"yes", "no"}):
        return None
    if not words or re.match(r"\W*(?:yes\W+(?:or |and )?no\b(?! [a-z]{3})|no\W+(?:or |and )?yes\b)", sentence):
        return None
    if words[0] in ("yes", "yeah", "yep"):
        return True
    if re.match(r"\W*no(?:\s*[,:;]|(?:\W+no)*\W*$)", sentence):
        return False
    if is_unreadable(answer):
        return None
    if closing := re.search(r"(?:[,:]|\bis|\bso|\bsay) \W?(yes|no)\W*(?:,|$)", sentence):
        return closing[1] == "yes"
    sentence = re.split(r" (?:that|which|who) (?:is|are|does|do|has|have|was|can)", sentence)[0]
    if _DENIAL.search(sentence):
        return False
    # "There is a cat" says nothing about a dog.
    asked = set(plain_words(question.partition("?")[0]).split()) - _FUNCTION_WORDS
    named = {*words, *(word.removesuffix("s") for word in words)}
    is_about_it = asked <= named or set(words) <= {*_FUNCTION_WORDS, "one"}
    return True if is_about_it and _ASSERTION.search(sentence) else None


def is_yes(answer: str) -> bool:
    """POPE's published rule: yes, unless the first sentence has "No", "no" or "not". So nonsense is yes."""
    return {"No", "no", "not"}.isdisjoint(answer.strip().partition(".")[0].replace(",", "").split(" "))


def f1_score(true_positives: float, false_positives: float, false_negatives: float) -> float:
    return true_positives and 200 * true_positives / (2 * true_positives + false_positives + false_negatives)


def matches_short_answer(answer: str, reference: str, question: str = "") -> bool:
    """For an open question among multiple-choice ones."""
    expected = normalize_answer(reference)
    if expected in ("yes", "no"):
        return read_yes_no(answer, question) is (expected == "yes")
    given = _PREAMBLE.sub("", without_markup(answer).lower())
    return bool(given) and expected in (normalize_answer(answer), normalize_answer(given))


def _first_sentence(answer: str) -> str:
    unmarked = re.sub(r":\s+", ": ", without_markup(answer).lower())
    return " ".join(re.split(r"[.!?\n]", unmarked, maxsplit=1)[0].split())
