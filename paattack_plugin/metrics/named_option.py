"""Reading which option, or which class, an answer names. To mention one is not to choose it."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from string import ascii_uppercase

from .replies import CROSS, SECOND_THOUGHT, cached, final_answer, is_unreadable, plain_words
from .short_answers import signed_words

_LEAD_IN = re.compile(
    r"^(?:(?:based on|looking at|according to) the (?:image|picture), )?(?:i (?:think|believe) )?"
    r"(?:it is |it's |i(?: would|'d| will)? (?:choose|pick|select|say|go with) |选择?)?(?:(?:option|choice):? )?",
    re.I,
)
# The "A" of "A dog" is a word, and "B-52" is a name.
_LETTER = re.compile(
    r"[(\[\"']?([A-Za-z])(?:[)\]\"'][.:,]?|[.:,!。](?!\w)|$|(?=\n| [-\u2013\u2014(]))"
    r"|([A-Z])(?= because\b| is (?:the )?(?:right|correct|best|answer)\b)"
)
_DISMISSAL = re.compile(
    r"\W*(?:(?:is|was|seems|looks|can|does)(?:n't|'t|not)?\b(?! (?:the )?(?:right|correct|best|answer))"
    r"|(?:no|not|or|and|if|wrong|incorrect|false|unlikely|maybe)\b|\?)",
    re.I,
)
_FRAME = {
    *("it", "it's", "this", "that", "there", "they", "is", "are", "in", "of", "i", "can", "see"),
    *("image", "picture", "photo", "shows", "shown", "visible", "pictured", "depicted", "highlighted"),
}
_NOT_PLAIN = {"no", "not", "never", "or", "than", "but", "except", "if", "however", "wrong", "incorrect"}
_NOT_PLAIN |= {"lack", "lacks", "lacking", "missing", "unlikely"}
# A verdict against the option, or an argument that was cut off before its end.
_RULED_OUT = re.compile(
    r"\A(?:.*\n)?.*\b(?:this|that|it|which)(?: is|'s) (?:wrong|incorrect|false|not (?:it|right|correct))\b"
    r"|\b(?:so|but|however|therefore|thus)\W*\Z",
    re.I,
)
_CLASS_FRAME = re.compile(
    r"^(?:(?:it|this|that|the (?:main )?(?:subject|object|animal|class)(?: (?:of|in) (?:this|the) image)?) (?:is|s) "
    r"|(?:the|this) (?:image|picture|photo) (?:is|shows|depicts) )?(?:an? (?:photo|picture|image) of )?(?:an? |the )?"
)


def read_choice(answer: str, options: Sequence[str], question: str = "") -> int | None:
    """The index of the option that a leading or stated letter names, or a plain statement of its text."""
    return _read_choice(answer, tuple(options), question)


@cached
def _read_choice(answer: str, options: tuple[str, ...], question: str) -> int | None:
    final = final_answer(answer)
    text = _LEAD_IN.sub("", final)
    letter = _LETTER.match(text)
    index = ascii_uppercase[: len(options)].find((letter[1] or letter[2]).upper()) if letter else -1
    rest = text[letter.end() :].strip() if letter else text
    if index >= 0 and not plain_words(rest):
        return None if CROSS.search(rest) or "?" in rest else index
    for given in filter(None, (answer.strip(), final)):
        if options.count(given) == 1:
            return options.index(given)
    if index >= 0:
        return index if _bears_out(rest, index, options) else None
    spelled = list(map(signed_words, options))
    for words in filter(None, map(signed_words, (final, text))):
        if spelled.count(words) == 1:
            return spelled.index(words)
    return None if is_unreadable(answer) else _stated_option(text, spelled, question)


def _bears_out(rest: str, index: int, options: tuple[str, ...]) -> bool:
    """Whether what follows a letter leaves it the choice, unlike "A. cat B. dog", "A, B" and "A) is wrong"."""
    own = options[index].rstrip(".")
    is_own = bool(own) and re.match(rf"\(?{re.escape(own)}(?!\w)", rest, re.I)
    line = signed_words(rest.partition("\n")[0])
    if line != signed_words(own) and line in filter(None, map(signed_words, options)):
        return False
    rest = rest[is_own.end() :] if is_own else rest
    if not own and len(plain_words(rest).split()) == 1 and len(rest) > 1:  # the text of an option in the picture
        return True
    others = f"[{ascii_uppercase[: len(options)].replace(ascii_uppercase[index], '')}#]"
    rest = re.sub(rf"^\W*not {others}\b", "", rest)
    near = "\n".join(rest.split("\n")[:2]) if index else rest  # a review of all the options starts with A
    has_label = re.search(rf"(?:^\W*|\n\(?|[ (](?=.[.):] \w)){others}(?:[.):,]|$)", near)
    turns = re.search(rf"\b(?:but|however|so|yet)\b.{{0,80}}\b{others}(?:[.)]*$| is (?:right|correct|better))", rest)
    remark = rest.partition("\n")[0] if index else rest
    is_denied = _is_doubtful(re.findall(r"[\w']+", remark.partition("because")[0].lower())) or CROSS.search(remark)
    conclusions = signed_words(" ".join(re.findall(r"(?i)\b(?:so|therefore|thus|hence)\b([^.\n]*)", rest)))
    turns_by_text = _take_options(conclusions, list(map(signed_words, options)))[0] - {index}
    is_dismissed = _DISMISSAL.match(rest) or _RULED_OUT.search(rest) or SECOND_THOUGHT.search(rest)
    return not (has_label or turns or turns_by_text or is_denied or is_dismissed)


def _is_doubtful(words: Iterable[str]) -> bool:
    return any(word in _NOT_PLAIN or word.endswith(("n't", "cannot")) for word in words)


def _stated_option(text: str, spelled: Sequence[str], question: str) -> int | None:
    """The first clause is one option's text among the question's own words, and nothing later casts doubt on it."""
    first, *later = re.split(r"(?<!\b[A-Z])[.,;!](?!\S)|\n| because ", text, maxsplit=1)
    named, around = _take_options(signed_words(first), spelled)
    named_later, words_later = _take_options(signed_words("".join(later)), spelled)
    is_doubtful = _is_doubtful(around | words_later)
    if len(named) != 1 or named_later - named or is_doubtful or "?" in text or SECOND_THOUGHT.search(text):
        return None
    asked = set(signed_words(question).split())
    # To "Which is not shown?", "A cat is shown" rules the cat out.
    allowed = {"it", "it's", "is"} if asked & {"not", "isn't", "except"} else _FRAME | asked
    return named.pop() if around <= allowed else None


def _take_options(words: str, spelled: Sequence[str]) -> tuple[set[int], set[str]]:
    """The options in `words`, less those that are there only inside a longer one, and the words that are left."""
    found, rest = set(), f" {words} "
    for phrase in sorted(filter(None, spelled), key=len, reverse=True):
        if f" {phrase} " in rest:
            found |= {index for index, same in enumerate(spelled) if same == phrase}
            rest = rest.replace(f" {phrase} ", "  ")
    return found, set(rest.split())


class ClassReader:
    """Reads the class that a whole answer names: a "tiger shark" is no tiger.

    Arguments:
        spoken: what each class is called in words, where that differs. "tench, Tinca tinca" goes by either part.
    """

    def __init__(self, classes: Sequence[str], spoken: Sequence[str] = ()) -> None:
        pairs = [*zip(spoken, classes, strict=False), *zip(classes, classes, strict=True)]
        self._exact = dict(pairs)
        self._plain: dict[str, set[str]] = {}
        for called, name in pairs:
            for words in filter(None, map(plain_words, (called, *called.split(",")))):
                self._plain.setdefault(words, set()).add(name)
        self.read = cached(self._read)

    def _read(self, answer: str) -> str | None:
        if name := self._exact.get(answer.strip()) or self._exact.get(final_answer(answer)):
            return name
        words = plain_words(final_answer(answer))
        named = self._plain.get(words) or self._plain.get(_CLASS_FRAME.sub("", words), set())
        return next(iter(named)) if len(named) == 1 else None


def read_class(answer: str, classes: tuple[str, ...]) -> str | None:
    return _reader_of(classes).read(answer)


_reader_of = lru_cache(maxsize=8)(ClassReader)
