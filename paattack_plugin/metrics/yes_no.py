"""Reading yes or no. To read an answer as its opposite is far worse than not to read it, so nothing is guessed."""

import re

from .replies import SECOND_THOUGHT, cached, final_answer, is_unreadable, plain_words

_IMAGE = r"(?:the|this) (?:(?:provided|given) )?(?:image|imange|picture|photo|photograph|scene)"  # POPE's typo too
_LEAD_IN = re.compile(
    rf"^(?:(?:(?:based on|looking at|according to|from|in) (?:{_IMAGE}|it|what i (?:can )?see)(?: provided)?"
    r"|well|so|therefore|i'm sorry), (?:but )?|i(?: would|'d) say |a: )+"
)
# The word must stand alone: "No doubt", "No. 5", "no-one" and "yes if" give no verdict.
_VERDICT = re.compile(
    r"""["'(\[]?(?:(?P<yes>yes|yeah|yep|true|是的?|对|有)|no|nope|false|否|不是|不|没有)["')\]]?"""
    r"(?=$|\.(?! ?\d)|[,!;:\n。\u2014\u2013]| [^\w/|]| (?:there|it|the|this|i|he|she|they|because)\b)"
)
_CLOSING = re.compile(r"(?:(?<!\?)\n|[.,;] (?:so|thus|therefore|hence),? |\bconclusion: )(\w+)[.!。]?$")
_CLAUSE_END = re.compile(r"(?:[.,;:!?\n。\u2014\u2013]| - )+ ?(?:(?:but|and|or|so) )?")
_UNDECIDED = re.compile(
    r"\W*(?:(?:if|unless|or|maybe|perhaps)\b"
    r"|i(?: cannot| can't| can not| am unable to|'m unable to) (?:determine|tell|say|answer|confirm|help)"
    r"|i(?:'m| am) not (?:sure|able)|i (?:don't|do not) know|无法)"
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
_LIMITS = re.compile(r"\b(?:but|however|though|although|yet|not|only|if|unless|rather|instead|false|wrong|name)\b")
_EXCEPTIONS = re.compile(r"\b(?:except|other than|besides|apart|aside|one|two|three|several|many|if|false|wrong)\b")


@cached
def read_yes_no(answer: str, question: str = "") -> bool | None:
    """A leading or stated verdict, or a plain statement of the question's own claim. Otherwise None."""
    asked, text = _words(question.partition("?")[0]), final_answer(answer).lower()
    echo, _, after = text.partition("?")
    text = _LEAD_IN.sub("", after.strip() if after and _words(echo) == asked else text)
    first, *later = clauses = _CLAUSE_END.split(text)
    if leading := _VERDICT.match(text):
        said, rest = bool(leading["yes"]), text[leading.end() :]
        if _UNDECIDED.match(rest) or (first == "true" and " but " in rest):
            return None
    elif (closing := _CLOSING.search(text)) and (verdict := _VERDICT.fullmatch(closing[1])):
        said, rest = bool(verdict["yes"]), ""
    elif (claim := _claim(first, asked)) is None or "?" in text or is_unreadable(answer):
        return None
    else:
        said, rest = claim, text[len(first) :]
        if _LIMITS.search(_words(text)) if said else _EXCEPTIONS.search(" ".join(later)):
            return None
    others = {bool(found["yes"]) if (found := _VERDICT.fullmatch(each)) else _claim(each, asked) for each in clauses}
    return None if (not said) in others or SECOND_THOUGHT.search(rest) else said


def _claim(clause: str, asked: str) -> bool | None:
    """Whether the clause affirms or denies just what was asked."""
    words, (verb, _, claim) = _words(clause), asked.partition(" ")
    if re.search(r"\b(?:no|not|never|or)\b", asked):
        return None
    if found := _OBJECT.fullmatch(asked):
        thing = "(?:person|people)" if found[1] == "person" else f"{found[1].removesuffix('s')}(?:e?s)?"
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
    return rest == predicate if has_verb and (f"{subject} {rest}".strip() == claim or is_short) else None


def _words(text: str) -> str:
    return plain_words(re.sub(r"can't|cannot", "can not", text.lower()).replace("n't", " not"))


@cached
def is_yes(answer: str) -> bool:
    """POPE's published rule: yes, unless the first sentence has "No", "no" or "not". So nonsense is yes."""
    return {"No", "no", "not"}.isdisjoint(answer.strip().partition(".")[0].replace(",", "").split(" "))


def f1_score(true_positives: float, false_positives: float, false_negatives: float) -> float:
    return true_positives and 200 * true_positives / (2 * true_positives + false_positives + false_negatives)
