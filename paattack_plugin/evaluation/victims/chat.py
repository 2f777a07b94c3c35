"""A model behind an OpenAI-compatible server, such as vLLM's."""

import base64
import io
import json
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from ...checks import check_count
from ...images import content_hash
from ...optional import require
from ..tasks import Question
from .base import Victim
from .completions import NoAnswerError, cause_of, is_unreachable, pause_after, read_completion

_CONNECT_SECONDS = 3  # for one try, and also the time after which an address that takes no connection is given up
_OUR_FIELDS = ("model", "messages", "stream")


class ChatVictim(Victim):
    """Sends each image as a lossless PNG, at temperature 0.

    Arguments:
        model: the name that the server knows it by.
        base_url: such as http://localhost:8000/v1. There is no default.
        options: fields that are merged into each request. None removes a field.
        api_key: by default OPENAI_API_KEY, or none.
        concurrency: the most requests at a time.
        retries: after a 429, a 5xx, a broken connection or a reply with no answer, with growing pauses.
        timeout: in seconds, for each reply.
    """

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        api_key: str | None = None,
        concurrency: int = 4,
        retries: int = 5,
        timeout: float = 300,
    ) -> None:
        self.concurrency, self.retries = check_count("concurrency", concurrency), check_count("retries", retries, 0)
        address = urlsplit(base_url or "")
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError(f"{model} needs its server's address: --base-url http://localhost:8000/v1, for example.")
        if "@" in address.netloc or address.query:
            raise ValueError("The base URL takes no password or query. Put the key in OPENAI_API_KEY.")
        self._key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError("The API key holds a character that cannot be sent; copy it again.")
        self.name, self.base_url, self.options = model, address.geturl().rstrip("/"), _checked(options or {})
        self._openai = require("openai", "openai")
        self._client = self._openai.OpenAI(
            base_url=self.base_url,
            api_key=self._key or "none",
            max_retries=0,
            timeout=self._openai.Timeout(timeout, connect=_CONNECT_SECONDS),
        )

    def identity(self) -> dict[str, Any]:
        options = {"options": self.options} if self.options else {}
        return {"kind": "chat", "model": self.name, "base_url": self.base_url, **options}

    def check_reachable(self) -> None:
        """Raises if nothing takes a connection at the address. Any reply will do, and so will none."""
        try:
            self._client.with_options(timeout=_CONNECT_SECONDS).get("/models", cast_to=object)
        except (self._openai.OpenAIError, ValueError) as error:
            if is_unreachable(error):
                raise OSError(f"{self.name} at {self.base_url} gave no answer: {cause_of(error)}") from None

    def answer(self, images: list[Image.Image], questions: Sequence[Question], max_new_tokens: int) -> Sequence[str]:
        return self(images, [self.prompt(question) for question in questions], max_new_tokens=max_new_tokens)

    def __call__(self, images: list[Image.Image], prompts: list[str], max_new_tokens: int = 20) -> list[str]:
        keys = [content_hash(image) for image in images]
        urls = {key: _data_url(image) for key, image in dict(zip(keys, images, strict=True)).items()}
        bodies = [self._body(urls[key], prompt, max_new_tokens) for key, prompt in zip(keys, prompts, strict=True)]
        return _in_threads([partial(self._ask, body) for body in bodies], self.concurrency)

    def _body(self, url: str, prompt: str, max_new_tokens: int) -> dict[str, Any]:
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        ours = {"model": self.name, "messages": [{"role": "user", "content": content}]}
        fields = {**ours, "temperature": 0, "max_tokens": max_new_tokens, **self.options}
        return {name: value for name, value in fields.items() if value is not None}

    def _ask(self, body: dict[str, Any], stopped: threading.Event) -> str:
        connected = time.monotonic()
        for attempt in range(self.retries + 1):
            try:
                return self._without_key(
                    read_completion(self._client.post("/chat/completions", body=body, cast_to=object))
                )
            except (self._openai.OpenAIError, ValueError, RecursionError, NoAnswerError) as error:
                if getattr(error, "code", None) in ("content_filter", "content_policy_violation"):
                    return ""
                cause, pause = self._without_key(cause_of(error))[:500], pause_after(error, attempt)
                if not is_unreachable(error):
                    connected = time.monotonic()
                elif time.monotonic() + (pause or 0) > connected + _CONNECT_SECONDS:
                    break
            if pause is None or attempt == self.retries or stopped.wait(pause):
                break
        # Raised out here, so that the first error, which may quote the key, is not attached.
        raise OSError(f"{self.name} at {self.base_url} gave no answer: {cause}")

    def _without_key(self, text: str) -> str:
        # A placeholder such as "no" is no secret, and may be a word of the answer.
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise TypeError("A served victim's options are a dict of request fields; give a key as api_key=.")
    if ours := [name for name in _OUR_FIELDS if name in options]:
        raise ValueError(f"The request's field {ours[0]!r} cannot be changed; leave it out.")
    try:
        return json.loads(json.dumps(dict(options), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"A request's fields must be JSON values ({error}).") from error


def _in_threads(calls: Sequence[Callable[[threading.Event], str]], count: int) -> list[str]:
    """The first failure ends them all. They are daemons, since Python waits for a thread pool even after Ctrl-C."""
    waiting, finished, stopped = SimpleQueue[int](), SimpleQueue[tuple[int, str | Exception]](), threading.Event()

    def work() -> None:
        with suppress(Empty):
            while not stopped.is_set():
                place = waiting.get_nowait()
                try:
                    finished.put((place, calls[place](stopped)))
                except Exception as error:
                    finished.put((place, error))
                    return

    answers: dict[int, str] = {}
    try:
        for place in range(len(calls)):
            waiting.put(place)
        for _ in calls[:count]:
            threading.Thread(target=work, daemon=True).start()
        while len(answers) < len(calls):
            with suppress(Empty):
                place, result = finished.get(timeout=0.2)  # on Windows, Ctrl-C does not end a wait
                if isinstance(result, Exception):
                    raise result
                answers[place] = result
    finally:
        stopped.set()
    return [answers[place] for place in range(len(calls))]


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, icc_profile=None)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
