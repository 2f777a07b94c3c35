"""What a server sends back: an answer, or a failure and whether to ask again."""

from contextlib import suppress
from typing import Any

from ...metrics.replies import is_thinking_aloud, without_reasoning

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60
_OWN_ENDINGS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")  # the model's, by each server's name
_PASSING_STATUSES = (408, 409, 429)
_AMPLE_TOKENS = 2000  # a model that has not answered after so many is rambling, as an attack can make it do


class NoAnswerError(Exception):
    """A reply that is the server's failure. Stored as an answer, it would pass for a model that an attack silenced."""


def read_completion(reply: Any) -> str:
    """The answer, which is empty only where the model refused, chose to say nothing, or had ample room to answer."""
    choices = reply.get("choices") if isinstance(reply, dict) else None
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    ending, message = choice.get("finish_reason"), choice.get("message")
    if error := (isinstance(reply, dict) and reply.get("error")) or choice.get("error"):
        raise NoAnswerError(f"the server failed ({error!s:.300}). Run the command again.")
    if ending in ("error", "abort", "tool_calls"):
        raise NoAnswerError(f"the server ended the reply with {ending!r:.60}. Run the command again.")
    if not isinstance(message, dict):
        raise NoAnswerError("the reply holds no chat completion. Is the server well, and does the address end in /v1?")
    content, is_refused = message.get("content"), ending == "content_filter" or message.get("refusal")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part["text"] for part in content if isinstance(part.get("text"), str)]
        is_refused = is_refused or any("refusal" in part for part in content)
        content = "".join(texts) if texts else None
    if not isinstance(content, str | None) or ("content" not in message and not is_refused and ending != "length"):
        raise NoAnswerError("the reply's message holds no text. Run the command again.")
    text = (content or "").encode(errors="replace").decode().strip()  # half a surrogate pair cannot be stored
    if is_refused or (without_reasoning(text) and not is_thinking_aloud(text)):
        return text
    if ending == "length" and _tokens_spent(reply) < _AMPLE_TOKENS:
        raise NoAnswerError(
            "it spent its tokens on reasoning, or on nothing, and never answered. Add --max-new-tokens 2048, or turn "
            "its reasoning off, as with --request 'chat_template_kwargs={\"enable_thinking\": false}'."
        )
    if ending not in (*_OWN_ENDINGS, "length"):
        raise NoAnswerError(f"the reply has no answer, and its finish_reason is {ending!r:.60}. Run the command again.")
    return text


def _tokens_spent(reply: dict[str, Any]) -> int:
    count = usage.get("completion_tokens") if isinstance(usage := reply.get("usage"), dict) else None
    return count if isinstance(count, int) else 0


def is_unreachable(error: Exception) -> bool:
    return type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout")


def cause_of(error: Exception) -> str:
    if is_unreachable(error):
        return f"no connection ({error.__cause__}). Is the server running, and is the address right?"
    if isinstance(error, ValueError | RecursionError):
        return "the reply is not JSON. Run the command again."
    refused = [name for name in ("max_tokens", "temperature") if name in str(error)]
    is_bad_request = getattr(error, "status_code", None) == 400
    return (
        f"if it takes no {refused[0]}, add --request {refused[0]}=null. " if refused and is_bad_request else ""
    ) + str(error)


def pause_after(error: Exception, attempt: int) -> float | None:
    """In seconds, as the server asks if it does. None where to ask again would not help."""
    status = getattr(error, "status_code", 500)
    if 300 <= status < 500 and status not in _PASSING_STATUSES:
        return None
    headers = getattr(getattr(error, "response", None), "headers", {})
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return min(_LONGEST_PAUSE, unit * float(headers[name]))
    return min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**attempt)
