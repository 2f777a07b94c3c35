"""The names that options and flags choose from. It imports no torch, so that `--help` is quick."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
TOKEN_WEIGHTS = ("auto", "attention", "norm", "uniform")
SELECTIONS = ("farthest", "nearest")
MODEL_SOURCES = ("timm", "hf", "open_clip")
PA_OPTIONS = ("guidance_weight", "temperature", "attention_layer", "token_weights", "selection")
_STEP_OPTIONS = ("steps", "alpha", "random_start", "compile")


class Method(NamedTuple):
    path: str  # its file and class in paattack_plugin.attacks
    options: tuple[str, ...] = ()  # beside those of every attack
    presets: tuple[str, ...] = ("", "-fast", "-strong")


ATTACKS = {
    "pa": Method("pa.PAAttack", ("prototypes", *PA_OPTIONS)),
    "centroid": Method("centroid.CentroidAttack", ("prototypes",)),
    "veattack": Method("veattack.VEAttack"),
    "attackvlm": Method("attackvlm.AttackVLM"),
    "mix": Method("mix.MixAttack", ("words", "tokenizer", "text_embeddings")),
    "vt": Method("vt.VTAttack", ("tokenizer", "clusters")),
    "m-attack": Method("m_attack.MAttack", ("surrogates", "target")),
    "apgd": Method("apgd.WhiteBoxAPGD", ("loss",), presets=("",)),
    "noise": Method("noise.SignNoise", presets=("",)),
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
    particular = {*_STEP_OPTIONS, *(option for method in ATTACKS.values() for option in method.options)}
    stepping = [name for name in expand(names) if name != "noise"]
    used = {option for name in stepping for option in (*_STEP_OPTIONS, *METHODS[name].options)}
    return [option for option in options if option in particular - used]


def parse_model_name(name: str) -> tuple[str, str]:
    source, _, rest = name.partition(":")
    if source not in MODEL_SOURCES or not rest:
        raise ValueError(
            f"Cannot tell where the model {name!r} comes from. Write timm:NAME, hf:ID_OR_FOLDER, "
            "open_clip:ARCH/TAG or open_clip:hf-hub:ID."
        )
    return source, rest
