"""The attacks by name, and their options. It imports no torch, so that `--help` is quick."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .checks import check_choice, check_count, check_pixel_amount, check_positive, check_steps, check_weight, or_none
from .goals import Goal
from .parsing import parse_integer, parse_number, parse_step_size, parse_steps

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
MODEL_SOURCES = ("timm", "hf", "open_clip")


def parse_model_name(name: str) -> tuple[str, str]:
    source, _, rest = name.partition(":")
    if source not in MODEL_SOURCES or not rest:
        raise ValueError(
            f"Cannot tell where the model {name!r} comes from. Write timm:NAME, hf:ID_OR_FOLDER, "
            "open_clip:ARCH/TAG or open_clip:hf-hub:ID."
        )
    return source, rest


def checked_model_name(name: str) -> str:
    return ":".join(parse_model_name(name))


class Option(NamedTuple):
    check: Callable[[str, Any], object] | None = None  # of its name and value, from Python or from its flag
    flag: str | None = None
    parse: Callable[[str], Any] | None = None  # the flag's text
    help: str | None = None
    form: Mapping[str, Any] = {}  # the flag's further arguments to argparse
    decides: bool = True  # whether the result depends on it


def _one_of(choices: Sequence[str], flag: str, help: str) -> Option:
    return Option(partial(check_choice, choices=choices), flag, help=help, form={"choices": choices})


OPTIONS = {
    "eps": Option(check_pixel_amount),  # each command has its own flag
    "precision": _one_of(PRECISIONS, "--precision", "of the encoder's matrix products (default: auto)"),
    "batch_size": Option(
        or_none(check_count),
        "--batch-size",
        parse_integer,
        "images encoded together (default: suits the device)",
        decides=False,
    ),
    "seed": Option(or_none(partial(check_count, minimum=0)), "--seed", parse_integer, "default: 0"),
    "steps": Option(check_steps, "--steps", parse_steps, "a total (150), or one count a stage (50,100 or 150,)"),
    "alpha": Option(or_none(check_pixel_amount), "--alpha", parse_step_size, "the step size: 1/255"),
    "random_start": Option(flag="--no-random-start", help="start at the photo", form={"action": "store_false"}),
    "draws": Option(
        or_none(check_count), "--draws", parse_integer, "gradients a step where a defence or the model is random"
    ),
    "compile": Option(
        flag="--compile",
        help="run the encoder's blocks under torch.compile",
        form={"action": "store_true"},
        decides=False,
    ),
    "guidance_weight": Option(check_weight, "--guidance-weight", parse_number, "lambda"),
    "temperature": Option(or_none(check_positive), "--temperature", parse_number, "T: 1/20"),
    "attention_layer": Option(None, "--attention-layer", parse_integer, "the block whose attention pa reads"),
    "token_weights": _one_of(("auto", "attention", "norm", "uniform"), "--token-weights", "how pa weights tokens"),
    "selection": _one_of(("farthest", "nearest"), "--selection", "the prototype that pa pulls toward"),
    "words": Option(flag="--words", help="mix makes CLIP prefer the first of these to the others", form={"nargs": "+"}),
    "surrogates": Option(
        flag="--surrogate",
        parse=checked_model_name,
        help="a further encoder for m-attack; repeatable",
        form={"action": "append", "metavar": "MODEL"},
    ),
    "target": Option(None, "--target", Path, "the image that m-attack pulls toward", {"metavar": "IMAGE"}),
    "prototypes": Option(None, "--prototypes", Path, "needed by the pa and centroid attacks", {"metavar": "FILE"}),
}
RUN_OPTIONS = ("precision", "batch_size", "seed")  # every attack takes these, and eps
_STEPPING = ("steps", "alpha", "random_start", "draws", "compile")
BASE_OPTIONS = ("eps", *_STEPPING, *RUN_OPTIONS)  # EncoderAttack's
PA_OPTIONS = ("guidance_weight", "temperature", "attention_layer", "token_weights", "selection")


def check_values(attack: object, names: Iterable[str]) -> None:
    """Check the attributes of `attack` that have these names."""
    for name in names:
        if check := OPTIONS[name].check:
            check(name, getattr(attack, name))


def deciding_values(attack: object, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named attributes that decide the result, for `settings()`."""
    return {name: getattr(attack, name) for name in names if OPTIONS[name].decides}


class Method(NamedTuple):
    path: str  # its module and class in paattack_plugin
    options: tuple[str, ...]  # beside eps and RUN_OPTIONS
    goal: Goal = Goal.NOTHING
    presets: tuple[str, ...] = ("", "-fast", "-strong")


ATTACKS = {
    "pa": Method("attacks.PAAttack", (*_STEPPING, "prototypes", *PA_OPTIONS)),
    "centroid": Method("attacks.CentroidAttack", (*_STEPPING, "prototypes")),
    "veattack": Method("attacks.VEAttack", _STEPPING),
    "attackvlm": Method("attacks.AttackVLM", _STEPPING),
    "mix": Method("attacks.MixAttack", (*_STEPPING, "words", "tokenizer", "text_embeddings")),
    "vt": Method("attacks.VTAttack", (*_STEPPING, "tokenizer", "clusters"), Goal.CAPTION),
    "m-attack": Method("attacks.MAttack", (*_STEPPING, "surrogates", "target"), Goal.TARGET),
    "apgd": Method("attacks.WhiteBoxAPGD", (*_STEPPING, "loss"), Goal.QUESTIONS, presets=("",)),
    "auto": Method("evaluation.auto.WhiteBoxAuto", ("steps",), Goal.EACH_QUESTION, presets=("",)),
    "noise": Method("attacks.SignNoise", (), presets=("",)),
}
METHODS = {name + preset: method for name, method in ATTACKS.items() for preset in method.presets}
ATTACK_NAMES = tuple(METHODS)
STANDARD = ("centroid-fast", "pa-fast", "veattack-fast")


def expand(names: Iterable[str]) -> list[str]:
    """Each name once, with the members of `standard` in its place."""
    return list(dict.fromkeys(each for name in names for each in (STANDARD if name == "standard" else [name])))


def needs_prototypes(name: str) -> bool:
    return any("prototypes" in METHODS[each].options for each in expand([name]) if each in METHODS)


def ignored_options(names: Sequence[str], options: Iterable[str]) -> list[str]:
    """Those of `options` that would have no effect on any of the named attacks."""
    particular = {option for method in ATTACKS.values() for option in method.options}
    used = {option for name in expand(names) for option in METHODS[name].options}
    return [option for option in options if option in particular - used]
