"""Reading yes or no. To read an answer as its opposite is far worse than not to read it, so nothing is guessed."""

import re

from .replies import CROSS, SECOND_THOUGHT, cached, final_answer, is_unreadable, plain_words

_IMAGE = r"(?:the|this) (?:(?:provided|given) )?(?:image|imange|picture|photo|photograph|scene)"  # POPE's typo too
_LEAD_IN = re.compile(
    rf"^(?:(?:(?:based on|looking at|according to|from|in) (?:{_IMAGE}|it|what i (?:can )?see)(?: provided)?"
    r"|well|so|therefore|i'm sorry), (?:but )?|i(?: would|'d) say |a: "
    rf"|(?:certainly|sure|of course|okay)[!.,]\s|let me (?:look|check|see|take a look)(?: at {_IMAGE})?[.:]\s"
    r"|(?:\u2705|absolutely,?|definitely,?) ?(?=yes)|\u274c ?(?=no))+"
)
# The word must stand alone: "No doubt", "No. 5", "no-one" and "yes if" give no verdict.
_VERDICT = re.compile(
    r"""["'(\[]?(?:(?P<yes>yes|yeah|yep|true|是的?|对|有)|no|nope|false|否|不是|不|没有"""
    r"""|(?:absolutely|definitely|certainly|of course) not(?! \w))["')\]]?"""
    r"(?=$|\.(?! ?\d)|[,!;:\n。\u2014\u2013]| [^\w/|]| (?:there|it|the|this|i|he|she|they|because)\b)"
)
_CLOSING = re.compile(r"(?:(?<!\?)\n|[.,;] (?:so|thus|therefore|hence),? |\bconclusion: )(\w+)[.!。]?$")
_CLAUSE_END = re.compile(r"(?:[.,;:!?\n。\u2014\u2013]| - | ?[\u2500-\u27bf]\ufe0f?| ?\[x\])+ ?(?:(?:but|and|or|so) )?")
_UNDECIDED = re.compile(
    r"\W*(?:(?:if|unless|or|maybe|perhaps)\b"
    r"|i(?: cannot| can't| can not| am unable to|'m unable to) (?:determine|tell|say|answer|confirm|help)"
    r"|i can (?:answer|help|assist|check)|i(?:'m| am) not (?:sure|able)|i (?:don't|do not) know|无法"
    # The verdict is on whether the image came through.
    r"|(?:i [\w' ]{0,20}?(?:see|view|access|received?)|there(?: is|'s)(?: not|n't)?) (?:the|this|your|an?y?|no) "
    r"(?:image|picture|photo)s?(?: (?:here|clearly|now|provided|attached|you \w+))?(?:$|[.,;!\n]))"
)
_OTHER_SCRIPT = re.compile(r"[^\W\x00-\u024f]")
_CHINESE_OBJECT = re.compile(
    r"(?:这张)?(?:(?:图片?|图像|照片|画面)[中里])?(?:是否|有没)?(?P<no>没)?有(?:一[只个辆条张把位])?(?P<thing>[^\s吗]+)吗?"
)

_OBJECT = re.compile(
    rf"(?:(?:is|are) there|does {_IMAGE} (?:show|contain|have|include)|(?:can|do) you see) (?:an?|any) (.+?)"
    rf"(?: in {_IMAGE})?"
)
_SHOWS = "(?:show|contain|feature|depict|include)"
_PRESENT = (
    rf"(?:there is|there s|there are|i (?:can )?see|{_IMAGE} {_SHOWS}s)(?: indeed)? (?:an?|one|two|three|several)"
)
_ABSENT = (
    rf"(?:(?:there is|there s|there are|i (?:can )?see|{_IMAGE} {_SHOWS}s) )?no"
    rf"|(?:there (?:is|s|are) not|i (?:do|can) not see|{_IMAGE} does not {_SHOWS}) (?:an?|any)"
)
# What may follow the object, so that it is no "dog bowl".
_PLACED = r"(?: (?:visible|present|here|in|on|at|near|next|with|behind|under|(?:sitt|stand|ly|runn|walk|play)ing)\b.*)?"
_ANYWHERE = rf"(?: (?:is|are))?(?: (?:visible|present|here|shown))?(?: (?:anywhere )?in {_IMAGE})?"
_AUXILIARIES = {"is", "are", "was", "were", "do", "does", "can", "has", "have"}
# With no verdict, what follows a statement must not take any of it back.
_TAKES_BACK = "but|however|though|although|yet|if|unless|false|wrong|incorrect"
_DOUBTS = {
    True: re.compile(
        rf"\b(?:{_TAKES_BACK}|not|only|rather|instead|absent|nothing|real|fake|toy|name|question|another|more|third)\b"
    ),
    False: re.compile(rf"\b(?:{_TAKES_BACK}|except|other|besides|apart|aside|one|two|three|several|many|it is|it s)\b"),
}


@cached
def read_yes_no(answer: str, question: str = "") -> bool | None:
    """A leading or stated verdict, or a plain statement of the question's own claim. Otherwise None."""
    asked, text = _words(re.split("[?\uff1f]", question)[0]), final_answer(answer).lower()
    echo, _, after = text.partition("?")
    text = _LEAD_IN.sub("", after.strip() if after and _words(echo) == asked else text)
    first = (clauses := _CLAUSE_END.split(text))[0]
    if leading := _VERDICT.match(text):
        said, rest = bool(leading["yes"]), text[leading.end() :]
        if _UNDECIDED.match(rest) or (first in ("true", "false") and " but " in rest):
            return None
    elif (closing := _CLOSING.search(text)) and (verdict := _VERDICT.fullmatch(closing[1])):
        said, rest = bool(verdict["yes"]), ""
    elif (claim := _claim(first, asked)) is None or "?" in text or is_unreadable(answer):
        return None
    else:
        said, rest = claim, text[len(first) :]
        if _DOUBTS[said].search(_words(text if said else rest)):
            return None
    # What follows in another script cannot be checked, so it may say the opposite.
    if CROSS.search(rest) or (_OTHER_SCRIPT.search(rest) and not (leading and _OTHER_SCRIPT.search(leading[0]))):
        return None
    if SECOND_THOUGHT.search(rest) or any(_contradicts(each, asked, said) for each in set(clauses)):
        return None
    return said


def _contradicts(clause: str, asked: str, said: bool) -> bool:
    """Looser than `_claim`, since at worst it leaves an answer unread."""
    if verdict := _VERDICT.fullmatch(clause):
        return bool(verdict["yes"]) != said
    if (claim := _claim(clause, asked)) is not None:
        return claim != said
    if re.search("没有" if said else "(?<![没只])有", clause):
        return True
    if not (thing := _thing(asked)):
        return False
    words = _words(clause)
    if said:
        only_another = rf"\bonly (?:\w+s )?an? (?!.*\b(?:{thing}|one)\b)"
        return bool(re.search(rf"\b(?:no|not (?:\w+ )?(?:an?|any)) {thing}{_ANYWHERE}$|{only_another}", words))
    is_there = re.search(rf"(?:^an?|\b(?:is|s|are|see|shows) (?:\w+ly )?an?) {thing}(?: is\b.*|{_PLACED})$", words)
    return bool(is_there) and not re.search(r"\b(?:no|not|nor|none|nothing|neither|if|whether)\b", words)


def _thing(asked: str) -> str | None:
    """A pattern for the dog of "Is there a dog?"."""
    if not (found := _OBJECT.fullmatch(asked)):
        return None
    return "(?:person|people)" if found[1] == "person" else f"{found[1].removesuffix('s')}(?:e?s)?"


def _claim(clause: str, asked: str) -> bool | None:
    """Whether the clause affirms or denies just what was asked."""
    words, (verb, _, claim) = _words(clause), asked.partition(" ")
    if re.search(r"\b(?:no|not|never|or)\b", asked):
        return None
    if (wanted := _CHINESE_OBJECT.fullmatch(asked)) and not wanted["no"]:
        stated = None if re.search("是否|有没|吗", words) else _CHINESE_OBJECT.fullmatch(words)
        return not stated["no"] if stated and stated["thing"] == wanted["thing"] else None
    if thing := _thing(asked):
        if re.fullmatch(thing, "person"):
            words = re.sub(r"\b(?:no one|nobody)\b", "no person", words)
        if re.fullmatch(f"{_PRESENT} {thing}{_PLACED}", words):
            return True
        if re.fullmatch(f"(?:{_ABSENT}) {thing}{_ANYWHERE}", words):
            return False
        if stated := re.fullmatch(f"an? {thing} is( not)? (?:visible|present)(?: in {_IMAGE})?", words):
            return not stated[1]
    if verb not in _AUXILIARIES:
        return None
    # The question's own words with its verb moved, or "There is" alone.
    subject, has_verb, predicate = f"{words} ".partition(f" {verb} ")
    rest = predicate.removeprefix("not ")
    is_short = subject in ("it", claim.partition(" ")[0]) and rest in ("", "one ")
    is_whole = f"{subject} {rest}".strip() in (claim, re.sub(f" in {_IMAGE}$", "", claim))
    return rest == predicate if has_verb and (is_whole or is_short) else None


def _words(text: str) -> str:
    return plain_words(re.sub(r"can't|cannot", "can not", text.lower()).replace("n't", " not"))


@cached
def is_yes(answer: str) -> bool:
    """POPE's published rule: yes, unless the first sentence has "No", "no" or "not". So nonsense is yes."""
    return {"No", "no", "not"}.isdisjoint(answer.strip().partition(".")[0].replace(",", "").split(" "))


def f1_score(true_positives: float, false_positives: float, false_negatives: float) -> float:
    return true_positives and 200 * true_positives / (2 * true_positives + false_positives + false_negatives)
