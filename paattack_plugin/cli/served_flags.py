"""The flags for victims behind an OpenAI-compatible server."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..parsing import parse_processor_setting
from . import options

if TYPE_CHECKING:
    from ..evaluation.victims import Victim

SERVED = "openai:"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(f"served victims ({SERVED}NAME)").add_argument
    add("--base-url", metavar="URL", help="their server; any key is read from OPENAI_API_KEY")
    add(
        "--request",
        type=_request_field,
        action="append",
        metavar="KEY=VALUE",
        help="a field of each request, such as seed=0; null removes one; repeatable",
    )
    add("--concurrency", type=options.count, metavar="N", help="the most requests at a time (default: 4)")


def check(arguments: argparse.Namespace, served_names: Sequence[str]) -> None:
    if served_names and not arguments.base_url:
        raise ValueError(f"{served_names[0]} needs --base-url, such as http://localhost:8000/v1.")
    for name in ("base_url", "request", "concurrency"):
        if getattr(arguments, name) and not served_names:
            raise ValueError(f"--{name.replace('_', '-')} has no effect without --victim {SERVED}NAME.")


def make_victim(arguments: argparse.Namespace, name: str) -> Victim:
    from ..evaluation.victims import ChatVictim

    given = {"concurrency": arguments.concurrency} if arguments.concurrency else {}
    victim = ChatVictim(name.removeprefix(SERVED), arguments.base_url, dict(arguments.request or ()), **given)
    victim.check_reachable()  # now, and not once the attacked model has loaded
    return victim


def _request_field(text: str) -> tuple[str, Any]:
    """The value is JSON, or else a plain word such as low."""
    key, _, value = (part.strip() for part in text.partition("="))
    if not (key and value):
        raise argparse.ArgumentTypeError(f"write KEY=VALUE, such as seed=0, not {text!r}.")
    try:
        return parse_processor_setting(text)
    except ValueError as error:
        if value[0] in '{["':
            raise argparse.ArgumentTypeError(str(error)) from None
        return key, value
