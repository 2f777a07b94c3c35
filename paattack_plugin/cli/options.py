"""The flags that commands share. Values are checked while parsing, before any model loads."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ..attacks import needs_prototypes
from ..attacks.pa import PA_OPTIONS, SELECTIONS, TOKEN_WEIGHTS
from ..checks import check_count, check_number, check_pixel_amount
from ..encoders import Encoder, load_model
from ..encoders.defences import load_visual_weights, read_visual_weights
from ..encoders.loading import parse_model_name
from ..execution.precision import PRECISIONS
from ..prototypes import Prototypes
from ..runs import shards
from ..runs.attack_run import file_budget

T = TypeVar("T")
_ATTACK_OPTIONS = ("steps", "alpha", "random_start", "precision", "batch_size", "seed", "words", *PA_OPTIONS)


def _flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse hides a ValueError's message."""

    def parse_flag(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_flag


def _fraction(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return check_number("it", float(numerator) / float(denominator if slash else 1))
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text!r} is not a number; write it like 4/255 or 0.0157.") from None


def _positive(text: str) -> float:
    if (value := _fraction(text)) <= 0:
        raise ValueError(f"it must be above 0, not {text}.")
    return value


def _whole(text: str, minimum: int = 1) -> int:
    if not text.strip().removeprefix("-").isdecimal():
        raise ValueError(f"{text!r} is not a whole number.")
    return check_count("it", int(text), minimum)


def _weight(text: str) -> float:
    return _fraction(text) and _positive(text)


budget = _flag_type(lambda text: file_budget(check_pixel_amount("eps", _fraction(text))))
count = _flag_type(_whole)
seed = _flag_type(partial(_whole, minimum=0))
model_name = _flag_type(lambda text: ":".join(parse_model_name(text)))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", type=Path, metavar="IMAGES", help="a folder; subfolders are read too")
    add = parser.add_argument_group("the model").add_argument
    add(
        "--model",
        required=True,
        type=model_name,
        help="timm:NAME, hf:ID_OR_FOLDER, open_clip:ARCH/TAG or open_clip:hf-hub:ID",
    )
    add(
        "--victim-encoder",
        metavar="WEIGHTS",
        help="open_clip weights (a file or open_clip:NAME) to load into its CLIP tower",
    )
    add("--feature-layer", type=int, help="an index into hidden_states (default: what the model reads)")
    add("--device", help="default: a GPU if there is one")
    add("--precision", choices=PRECISIONS, default="auto")
    add("--batch-size", type=count, help="images encoded together (default: suits the device)")
    add("--seed", type=seed, default=0, help="default: 0")
    parser.add_argument("--figures", action="store_true", help="also draw the run's figures")


def add_attack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the same command resumes here")
    parser.add_argument("--prototypes", type=Path, metavar="FILE", help="needed by the pa attacks")
    add = parser.add_argument_group("attack options (default: each attack's own)").add_argument
    add(
        "--steps",
        type=_flag_type(lambda text: tuple(map(_whole, text.split(",")))),
        help="one count a stage: 100,200",
    )
    add(
        "--alpha",
        type=_flag_type(lambda text: check_pixel_amount("alpha", _positive(text))),
        help="the step size: 1/255",
    )
    add("--no-random-start", dest="random_start", action="store_false")
    add("--guidance-weight", type=_flag_type(_weight), help="lambda")
    add("--temperature", type=_flag_type(_positive), help="T: 1/20")
    add("--attention-layer", type=int)
    add("--token-weights", choices=TOKEN_WEIGHTS)
    add("--selection", choices=SELECTIONS)
    add("--words", nargs="+", help="the words that mix pulls toward")


def attack_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _ATTACK_OPTIONS if (value := getattr(arguments, name)) is not None}


def read_prototypes(arguments: argparse.Namespace, attacks: Sequence[str]) -> Prototypes | None:
    if arguments.prototypes is None and any(map(needs_prototypes, attacks)):
        raise ValueError("The pa attacks need --prototypes FILE; build one with `paattack prototypes`.")
    return arguments.prototypes and Prototypes.load(arguments.prototypes)


def load_models(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, nn.Module]:
    """Each once, with any --victim-encoder in its tower."""
    device = shards.choose_device(arguments.device)
    weights = arguments.victim_encoder and read_visual_weights(arguments.victim_encoder)
    models = {name: load_model(name, device) for name in dict.fromkeys(names)}
    for model in models.values() if arguments.victim_encoder else ():
        load_visual_weights(model, weights)
    return models


def make_encoder(arguments: argparse.Namespace, model: nn.Module, prototypes: Prototypes | None = None) -> Encoder:
    encoder = Encoder(model, arguments.feature_layer)
    if prototypes is not None:
        prototypes.check_fits(encoder, weights=True)
    return encoder


def finish(summary: str, failed: Sequence[str]) -> int:
    """Only the leader reports failed images: torchrun would stop the others at the first such status."""
    if not shards.is_leader():
        return 0
    print(summary)
    if failed:
        print(f"paattack: {len(failed)} of the images could not be read; each is named above.", file=sys.stderr)
    return int(bool(failed))
