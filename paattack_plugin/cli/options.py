"""The flags that commands share. Values are checked while parsing, before torch or any model loads."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..defence_names import DEFENCE_EXAMPLES, parse_defence_name
from ..goals import Goal
from ..options import METHODS, OPTIONS, RUN_OPTIONS, checked_model_name, expand, ignored_options, needs_prototypes
from ..parsing import parse_budget, parse_count, parse_processor_setting
from .loading import add_loading_arguments

if TYPE_CHECKING:
    from torch import nn

    from ..encoders import Encoder
    from ..prototypes import Prototypes

T = TypeVar("T")
_FLAGS = {name: option.flag for name, option in OPTIONS.items() if option.flag}


def _flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse hides a ValueError's message."""

    def parse_flag(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_flag


def _defence_name(text: str) -> str:
    return "{}:{}".format(*parse_defence_name(text))


budget = _flag_type(parse_budget)
count = _flag_type(parse_count)
model_name = _flag_type(checked_model_name)


class _OneModel(argparse.Action):
    """argparse would keep the last, and a user who meant a comparison would get one model's figures."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if namespace.model is not None:
            raise argparse.ArgumentError(self, "it is given twice; run the command once for each model.")
        namespace.model = values


def _add_options(add: Callable[..., Any], names: Iterable[str]) -> None:
    for name in names:
        option = OPTIONS[name]
        typed = {"type": _flag_type(partial(_checked_value, name))} if option.parse else {}
        add(option.flag, dest=name, default=None, help=option.help, **typed, **option.form)


def _checked_value(name: str, text: str) -> Any:
    option = OPTIONS[name]
    value = option.parse(text) if option.parse else text
    if option.check:
        option.check(name, value)
    return value


def add_model_arguments(parser: argparse.ArgumentParser, images_optional: bool = False) -> None:
    parser.add_argument(
        "images",
        type=Path,
        nargs="?" if images_optional else None,
        metavar="IMAGES",
        help="a folder; subfolders are read too",
    )
    add = parser.add_argument_group("the model").add_argument
    add(
        "--model",
        required=True,
        type=model_name,
        action=_OneModel,
        help="timm:NAME, hf:ID_OR_FOLDER, open_clip:ARCH/TAG or open_clip:hf-hub:ID",
    )
    add(
        "--victim-encoder",
        metavar="WEIGHTS",
        help="open_clip weights (a file or open_clip:NAME) to load into its CLIP tower",
    )
    add_processor_argument(add)
    add("--feature-layer", type=int, help="an index into hidden_states (default: what the model reads)")
    add_loading_arguments(add)
    _add_options(add, RUN_OPTIONS)
    parser.set_defaults(precision="auto", seed=0)
    parser.add_argument("--figures", action="store_true", help="also draw the run's figures")


def add_processor_argument(add: Callable[..., Any]) -> None:
    add(
        "--processor",
        type=_flag_type(parse_processor_setting),
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of its transformers processor, such as do_image_splitting=false; repeatable",
    )


def add_size_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep-size",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="attack each photo at its own size, through the model's stock preprocessing (the default); "
        "or bring it to the encoder's size first, as the paper does",
    )
    parser.add_argument("--max-side", type=count, metavar="N", help="shrink larger photos to N pixels first")


def add_attack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the same command resumes here")
    parser.add_argument(
        "--defence",
        type=_flag_type(_defence_name),
        action="append",
        metavar="NAME:VALUE",
        help=f"what the deployed model does to a photo first: {DEFENCE_EXAMPLES}; repeatable, in order",
    )
    add_size_arguments(parser)
    add = parser.add_argument_group("attack options (default: each attack's own)").add_argument
    _add_options(add, [name for name in _FLAGS if name not in RUN_OPTIONS])


def check_folder(images: Path) -> None:
    if not (images.is_dir() and any(images.iterdir())):
        raise ValueError(f"No images in {images}: it is empty or is not a folder.")


def check_attack_flags(arguments: argparse.Namespace, attacks: Sequence[str]) -> None:
    """Refuse a flag that is missing, or that none of `attacks` would use."""
    if arguments.prototypes is None and (needy := [name for name in attacks if needs_prototypes(name)]):
        raise ValueError(f"{needy[0]} needs --prototypes FILE; build one with `paattack prototypes`.")
    targeted = [name for name in expand(attacks) if METHODS[name].goal is Goal.TARGET]
    if targeted and arguments.target is None:
        raise ValueError(f"{targeted[0]} needs --target IMAGE, the image to imitate.")
    if ignored := ignored_options(attacks, _given_options(arguments)):
        flags = ", ".join(_FLAGS[name] for name in ignored)
        raise ValueError(f"{flags} would have no effect on {', '.join(attacks)}; leave it out.")


def attack_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """For `make_attack`. It loads the surrogates and the target."""
    from ..encoders import load_model
    from ..images import read_image
    from ..runs import shards

    given = _given_options(arguments)
    given.pop("prototypes", None)  # read_prototypes gives these
    if "target" in given:
        given["target"] = read_image(given["target"])
    if "surrogates" in given:
        device = shards.choose_device(arguments.device)
        given["surrogates"] = [
            load_model(name, device, vision_only=True, dtype=arguments.dtype) for name in given["surrogates"]
        ]
    return given


def _given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}


def read_prototypes(arguments: argparse.Namespace, attacks: Sequence[str]) -> Prototypes | None:
    from ..prototypes import Prototypes

    check_attack_flags(arguments, attacks)
    return arguments.prototypes and Prototypes.load(arguments.prototypes)


def attacked_model_name(arguments: argparse.Namespace) -> str:
    """As tables and records show it."""
    name = " + ".join(filter(None, [arguments.model, arguments.victim_encoder]))
    return f"{name} in {arguments.dtype}" if arguments.dtype not in (None, "auto") else name


def make_encoder(
    arguments: argparse.Namespace,
    model: nn.Module,
    prototypes: Prototypes | None = None,
    may_answer: bool = True,
    defence: Sequence[str] | None = None,
) -> Encoder:
    """With the --processor settings. If the model `may_answer`, `encoder.processor` is the one for that too."""
    from ..encoders import Encoder, load_processor

    needed = arguments.processor or (may_answer and hasattr(model, "generate"))
    processor = load_processor(model, dict(arguments.processor)) if needed else None
    encoder = Encoder(model, arguments.feature_layer, processor=processor, defence=defence)
    if prototypes is not None:
        prototypes.check_fits(encoder, weights=True)
    return encoder


def finish(summary: str, failed: Sequence[str]) -> int:
    """Only the leader reports failed images: torchrun would stop the others at the first such status."""
    from ..runs import shards

    if not shards.is_leader():
        return 0
    print(summary)
    if failed:
        print(f"paattack: {len(failed)} of the images could not be read; each is named above.", file=sys.stderr)
    return int(bool(failed))
