"""The flags that commands share. Values are checked while parsing, before torch or any model loads."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..checks import check_count, check_number, check_pixel_amount, whole_levels
from ..choices import PRECISIONS, SELECTIONS, TOKEN_WEIGHTS, ignored_options, needs_prototypes, parse_model_name

if TYPE_CHECKING:
    from torch import nn

    from ..encoders import Encoder
    from ..prototypes import Prototypes

T = TypeVar("T")
_ATTACK_OPTIONS = (
    *("steps", "alpha", "random_start", "precision", "batch_size", "seed", "compile", "words", "surrogates", "target"),
    *("guidance_weight", "temperature", "attention_layer", "token_weights", "selection"),
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_FLAGS = {"random_start": "--no-random-start", "surrogates": "--surrogate"}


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


def _budget(text: str) -> float:
    """Whole 8-bit levels. 0.031 is how people write 8/255, though it is a little less."""
    eps = check_pixel_amount("eps", _fraction(text))
    digits = 0 if "/" in text else -int(Decimal(text).as_tuple().exponent)
    if digits >= 3 and round(nearest := round(eps * 255) / 255, digits) == eps:
        eps = nearest
    return whole_levels(eps) / 255


def _steps(text: str) -> int | tuple[int, ...]:
    """As in Python, 6 is a total, and 6, is one stage."""
    return tuple(map(_whole, text.removesuffix(",").split(","))) if "," in text else _whole(text)


def _processor_setting(text: str) -> tuple[str, Any]:
    key, _, value = (part.strip() for part in text.partition("="))
    if not (key and value):
        raise ValueError(f"write KEY=VALUE, such as do_image_splitting=false, not {text!r}.")
    try:
        return key, json.loads(_PYTHON_WORDS.get(value, value))
    except ValueError:
        raise ValueError(
            f"{value!r} is not JSON. Write false, 512, '\"text\"' or '{{\"longest_edge\": 512}}'."
        ) from None


budget = _flag_type(_budget)
count = _flag_type(_whole)
seed = _flag_type(partial(_whole, minimum=0))
model_name = _flag_type(lambda text: ":".join(parse_model_name(text)))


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
        help="timm:NAME, hf:ID_OR_FOLDER, open_clip:ARCH/TAG or open_clip:hf-hub:ID",
    )
    add(
        "--victim-encoder",
        metavar="WEIGHTS",
        help="open_clip weights (a file or open_clip:NAME) to load into its CLIP tower",
    )
    add_processor_argument(add)
    add("--feature-layer", type=int, help="an index into hidden_states (default: what the model reads)")
    add("--device", help="default: a GPU if there is one")
    add("--precision", choices=PRECISIONS, default="auto")
    add("--batch-size", type=count, help="images encoded together (default: suits the device)")
    add("--seed", type=seed, default=0, help="default: 0")
    parser.add_argument("--figures", action="store_true", help="also draw the run's figures")


def add_processor_argument(add: Callable[..., Any]) -> None:
    add(
        "--processor",
        type=_flag_type(_processor_setting),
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
    parser.add_argument("--prototypes", type=Path, metavar="FILE", help="needed by the pa and centroid attacks")
    add_size_arguments(parser)
    add = parser.add_argument_group("attack options (default: each attack's own)").add_argument
    add("--steps", type=_flag_type(_steps), help="a total (150), or one count a stage (50,100 or 150,)")
    add(
        "--alpha",
        type=_flag_type(lambda text: check_pixel_amount("alpha", _positive(text))),
        help="the step size: 1/255",
    )
    add("--no-random-start", dest="random_start", action="store_false", default=None)
    add("--guidance-weight", type=_flag_type(_weight), help="lambda")
    add("--temperature", type=_flag_type(_positive), help="T: 1/20")
    add("--attention-layer", type=int)
    add("--token-weights", choices=TOKEN_WEIGHTS)
    add("--selection", choices=SELECTIONS)
    add("--words", nargs="+", help="mix makes CLIP prefer the first of these to the others")
    add(
        "--surrogate",
        dest="surrogates",
        type=model_name,
        action="append",
        metavar="MODEL",
        help="a further encoder for m-attack; repeatable",
    )
    add("--target", type=Path, metavar="IMAGE", help="the image that m-attack pulls toward")
    add("--compile", action="store_true", default=None, help="run the encoder's blocks under torch.compile")


def check_folder(images: Path) -> None:
    if not (images.is_dir() and any(images.iterdir())):
        raise ValueError(f"No images in {images}: it is empty or is not a folder.")


def check_attack_flags(arguments: argparse.Namespace, attacks: Sequence[str]) -> None:
    """Refuse a flag that is missing, or that none of `attacks` would use."""
    if arguments.prototypes is None and (needy := [name for name in attacks if needs_prototypes(name)]):
        raise ValueError(f"{needy[0]} needs --prototypes FILE; build one with `paattack prototypes`.")
    if arguments.target is None and (targeted := [name for name in attacks if name.startswith("m-attack")]):
        raise ValueError(f"{targeted[0]} needs --target IMAGE, the image to imitate.")
    given = [*_given_options(arguments), *(["prototypes"] if arguments.prototypes else [])]
    if ignored := ignored_options(attacks, given):
        flags = ", ".join(_FLAGS.get(name, f"--{name.replace('_', '-')}") for name in ignored)
        raise ValueError(f"{flags} would have no effect on {', '.join(attacks)}; leave it out.")


def attack_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """For `make_attack`. It loads the surrogates and the target."""
    from ..encoders import load_model
    from ..images import read_image
    from ..runs import shards

    given = _given_options(arguments)
    if "target" in given:
        given["target"] = read_image(given["target"])
    if "surrogates" in given:
        device = shards.choose_device(arguments.device)
        given["surrogates"] = [load_model(name, device, vision_only=True) for name in given["surrogates"]]
    return given


def _given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _ATTACK_OPTIONS if (value := getattr(arguments, name)) is not None}


def read_prototypes(arguments: argparse.Namespace, attacks: Sequence[str]) -> Prototypes | None:
    from ..prototypes import Prototypes

    check_attack_flags(arguments, attacks)
    return arguments.prototypes and Prototypes.load(arguments.prototypes)


def load_models(arguments: argparse.Namespace, names: Sequence[str], vision_only: bool = False) -> dict[str, nn.Module]:
    """Each once, with any --victim-encoder in its tower."""
    from ..encoders import load_model
    from ..encoders.defences import load_visual_weights, read_visual_weights
    from ..runs import shards

    device = shards.choose_device(arguments.device)
    weights = arguments.victim_encoder and read_visual_weights(arguments.victim_encoder)
    models = {name: load_model(name, device, vision_only) for name in dict.fromkeys(names)}
    for model in models.values() if arguments.victim_encoder else ():
        load_visual_weights(model, weights)
    return models


def make_encoder(
    arguments: argparse.Namespace, model: nn.Module, prototypes: Prototypes | None = None, may_answer: bool = True
) -> Encoder:
    """With the --processor settings. If the model `may_answer`, `encoder.processor` is the one for that too."""
    from ..encoders import Encoder, load_processor

    needed = arguments.processor or (may_answer and hasattr(model, "generate"))
    processor = load_processor(model, dict(arguments.processor)) if needed else None
    encoder = Encoder(model, arguments.feature_layer, processor=processor)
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
