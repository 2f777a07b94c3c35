"""Reading which option, or which class, an answer names."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import ascii_uppercase

from .answers import is_unreadable, matches_short_answer, plain_words, without_markup
from .vqa import normalize_answer

# "A" before a noun and "I" before a verb are words, and "T-shirt" names no option.
_LETTER = re.compile(
    r"(?<![\w'/-])(?!A +(?!(?:is|was|and|or|because|since|as|seems|would)\b)[a-z0-9]|I +(?!is\b)[a-z])([A-Z])(?![\w'-])"
)
_STATED = re.compile(
    r"(?:answer|correct (?:choice|option)|choose|pick|select)(?: is| would be)?[\s:]*(?:option )?\W?$", re.I
)
_FRAMING = re.compile(r"^(?:answer |.*\b(?:is|it s|shows) )?(?:an? (?:photo|picture|image) of )?(?:an? |the )?")


def read_choice(answer: str, options: Sequence[str]) -> int | None:
    """The index of the one option that the answer names, by its letter or else by its text."""
    letters = list(ascii_uppercase[: len(options)])
    plain = without_markup(answer)
    alone = re.fullmatch(r"(?i)(?:(?:the )?(?:correct )?(?:answer|option|choice)(?: is)?:?)?\W*([a-z])\W*", plain)
    if alone and alone[1].upper() in letters:
        return letters.index(alone[1].upper())
    is_labelled = re.match(r"\W*[A-Z][.):\]]", plain)  # normalising would take the A of "A. dog" for an article
    for spelled in (str.strip,) if is_labelled else (str.strip, _words):
        same = [index for index, option in enumerate(options) if spelled(option) == spelled(answer) != ""]
        if len(same) == 1:
            return same[0]
    if is_unreadable(answer):
        return None
    # The F of "John F. Kennedy" is part of an option.
    for option in sorted(options, key=len, reverse=True):
        if len(option) > 1 and _LETTER.search(option):
            plain = re.sub(rf"(?<!\w){re.escape(option)}(?!\w)", "\u2026", plain)
    if named := [found for found in _LETTER.finditer(plain) if found[1] in letters]:
        letter = _meant_letter(plain, named)
        return None if letter is None else letters.index(letter)
    appearing = _appearing(_words(answer), [(_words(option), index) for index, option in enumerate(options)])
    return appearing.pop() if len(appearing) == 1 else None


def _meant_letter(answer: str, named: Sequence[re.Match[str]]) -> str | None:
    if len({found[1] for found in named}) == 1:
        return named[0][1]
    sure = [found for found in named if not re.match(r"[)\]]?(?:,| or| and|/) ?[(\[]?[A-Z]\b", answer[found.end() :])]
    if stated := [found for found in sure if _STATED.search(answer[max(0, found.start() - 40) : found.start()])]:
        return stated[-1][1]
    # "B. Option A has no tail" starts with its choice, while "A. cat B. dog" repeats the list.
    labels = [found for found in sure if re.match(r"[.):\]]\s*\w", answer[found.end() :])]
    return named[0][1] if labels == [named[0]] and named[0].start() <= 1 else None


def matches_choice(answer: str, reference: str, options: Mapping[str, str]) -> bool:
    """`reference` is a letter of `options`, which may be named by letter or by text, or a short answer."""
    if reference not in options:
        return matches_short_answer(answer, reference)
    texts = [options.get(letter, "") for letter in ascii_uppercase[: ascii_uppercase.index(max(options)) + 1]]
    return read_choice(answer, texts) == ascii_uppercase.index(reference)


def read_class(answer: str, classes: tuple[str, ...]) -> str | None:
    """The class that the whole answer names: a "tiger shark" is no tiger. "tench, Tinca tinca" goes by either part."""
    if answer.strip() in classes:
        return answer.strip()
    words, names = plain_words(without_markup(answer)), _class_names(classes)
    named = names.get(words) or names.get(_FRAMING.sub("", words), set())
    return next(iter(named)) if len(named) == 1 else None


@lru_cache(maxsize=8)
def _class_names(classes: tuple[str, ...]) -> dict[str, set[str]]:
    names: dict[str, set[str]] = {}
    for name in classes:
        for words in filter(None, map(plain_words, (name, *name.split(",")))):
            names.setdefault(words, set()).add(name)
    return names


def _words(text: str) -> str:
    return normalize_answer(re.sub(r"(?<!\w)-(?=\d)", "minus", without_markup(text).replace(":", " ")))


def _appearing(words: str, phrases: Sequence[tuple[str, int]]) -> set[int]:
    """The indices of the phrases in `words`, less those that are there only inside a longer one."""
    found, rest = set(), f" {words} "
    for phrase, _ in sorted(phrases, key=lambda each: -len(each[0])):
        if phrase and f" {phrase} " in rest:
            found |= {index for same, index in phrases if same == phrase}
            rest = rest.replace(f" {phrase} ", " | ")
    return found
