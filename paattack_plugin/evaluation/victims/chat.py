"""A model behind an OpenAI-compatible server, such as vLLM's."""

import base64
import io
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from ...checks import check_count
from ...images import content_hash
from ...optional import require
from ..tasks import Question
from .base import Victim


class ChatVictim(Victim):
    """Sends each image as a lossless PNG, at temperature 0.

    Arguments:
        model: the name that the server knows it by.
        base_url: such as http://localhost:8000/v1. There is no default.
        api_key: by default OPENAI_API_KEY, or none.
        concurrency: the most requests at a time.
        retries: after a 429, a 5xx or a broken connection, with growing pauses.
        timeout: in seconds, for each request.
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
        check_count("concurrency", concurrency)
        address = urlsplit(base_url or "")
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError(f"{model} needs its server's address: --base-url http://localhost:8000/v1, for example.")
        if "@" in address.netloc or address.query:
            raise ValueError("The base URL takes no password or query. Put the key in OPENAI_API_KEY.")
        self._key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError("The API key holds a character that cannot be sent; copy it again.")
        self.name, self.base_url, self.concurrency = model, address.geturl().rstrip("/"), concurrency
        self.options = dict(options or {})
        self._openai = require("openai", "openai")
        self._client = self._openai.OpenAI(
            base_url=self.base_url, api_key=self._key or "none", max_retries=retries, timeout=timeout
        )

    def identity(self) -> dict[str, Any]:
        return {"kind": "chat", "model": self.name, "base_url": self.base_url} | (
            {"options": self.options} if self.options else {}
        )

    def answer(self, images: list[Image.Image], questions: Sequence[Question], max_new_tokens: int) -> Sequence[str]:
        return self(images, [self.prompt(question) for question in questions], max_new_tokens=max_new_tokens)

    def __call__(self, images: list[Image.Image], prompts: list[str], max_new_tokens: int = 20) -> list[str]:
        keys = [content_hash(image) for image in images]
        urls = {key: _data_url(image) for key, image in dict(zip(keys, images, strict=True)).items()}
        requests = [(urls[key], prompt) for key, prompt in zip(keys, prompts, strict=True)]
        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(partial(self._ask, max_new_tokens), requests))

    def _ask(self, max_new_tokens: int, request: tuple[str, str]) -> str:
        url, prompt = request
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        try:
            reply = self._client.chat.completions.create(
                model=self.name,
                messages=[{"role": "user", "content": content}],
                temperature=0,
                max_tokens=max_new_tokens,
                extra_body=self.options,
            )
        except (self._openai.OpenAIError, ValueError) as error:
            if getattr(error, "code", None) in ("content_filter", "content_policy_violation"):
                return ""
            cause = self._without_key(str(error))[:300]
        else:
            text, cause = _read(reply)
            if text is not None:
                return self._without_key(text).strip()
            cause = self._without_key(cause)[:300]
        # Raised out here, so that the first error, which may quote the key, is not attached.
        raise OSError(f"{self.name} at {self.base_url} gave no answer: {cause}")

    def _without_key(self, text: str) -> str:
        # A placeholder such as "no" is no secret, and may be a word of the answer.
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text


def _read(reply: Any) -> tuple[str | None, str]:
    """The answer, or why there is none. A server's failure must not pass for a model that an attack has silenced."""
    choice = choices[0] if isinstance(choices := getattr(reply, "choices", None), list) and choices else None
    ending = getattr(choice, "finish_reason", None)
    if error := getattr(reply, "error", None) or getattr(choice, "error", None) or ending in ("error", "abort"):
        return None, f"the server failed ({ending if error is True else error}). Run the command again."
    if choice is None:
        return None, "the reply holds no chat completion. Is the server well, and does the address end in /v1?"
    content = getattr(choice.message, "content", None)
    if content is None and ending == "length":
        return None, "it used all its tokens before answering. Serve a reasoning model with its reasoning off."
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else "", ""


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, icc_profile=None)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
