import argparse
import importlib
import inspect
from types import SimpleNamespace

import pytest

from paattack_plugin.cli import attack, evaluate
from paattack_plugin.cli import options as flags
from paattack_plugin.options import ATTACKS, BASE_OPTIONS, RUN_OPTIONS, check_values, deciding_values, ignored_options


def parse(line, command=attack):
    parser = argparse.ArgumentParser(exit_on_error=False)
    command.add_arguments(parser)
    return parser.parse_args(f"photos --model hf:a --out out {line}".split())


@pytest.mark.parametrize("name", ATTACKS)
def test_the_table_agrees_with_the_class(name):
    module, _, class_name = ATTACKS[name].path.rpartition(".")
    attack_class = getattr(importlib.import_module(f"paattack_plugin.{module}"), class_name)
    taken = {name for base in attack_class.__mro__ for name in inspect.signature(base.__init__).parameters}
    assert taken >= {"eps", *RUN_OPTIONS, *ATTACKS[name].options}
    assert attack_class.goal is ATTACKS[name].goal


def test_flags_become_options():
    assert flags.attack_options(parse("--prototypes p")) == {"precision": "auto", "seed": 0}
    line = "--steps 2,3 --alpha 2/255 --no-random-start --compile --guidance-weight 0 --attention-layer -2 --words a b"
    assert flags.attack_options(parse(f"{line} --seed 7 --precision fp32 --batch-size 3 --selection nearest")) == {
        **{"steps": (2, 3), "alpha": 2 / 255, "random_start": False, "compile": True, "guidance_weight": 0},
        **{"attention_layer": -2, "words": ["a", "b"], "seed": 7, "precision": "fp32", "batch_size": 3},
        "selection": "nearest",
    }


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("alpha", 2, "Did you mean 2/255"),
        ("steps", 0, "at least 1"),
        ("seed", -1, "at least 0"),
        ("draws", 0, "at least 1"),
        ("batch_size", 0, "at least 1"),
        ("temperature", 0, "above 0"),
        ("guidance_weight", -1, "not be negative"),
        ("selection", "any", "farthest"),
    ],
)
def test_python_and_the_flags_refuse_alike(name, value, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        check_values(SimpleNamespace(**{name: value}), [name])
    with pytest.raises(argparse.ArgumentError, match=message):
        parse(f"--{name.replace('_', '-')} {value}")


def test_settings_leave_out_what_only_changes_the_speed():
    attack = SimpleNamespace(**dict.fromkeys(BASE_OPTIONS))
    assert set(BASE_OPTIONS) - set(deciding_values(attack, BASE_OPTIONS)) == {"batch_size", "compile"}


def test_an_option_is_ignored_only_if_no_attack_takes_it():
    given = ["steps", "alpha", "compile", "temperature", "seed", "precision", "batch_size"]
    assert ignored_options(["auto"], given) == ["alpha", "compile", "temperature"]
    assert ignored_options(["auto", "standard"], given) == []


@pytest.mark.parametrize("command", [attack, evaluate])
def test_defences_keep_their_order(command):
    assert parse("", command).defence is None
    assert parse("--defence jpeg:75 --defence blur:1", command).defence == ["jpeg:75", "blur:1.0"]


def test_the_attacked_models_name_has_its_weights():
    assert flags.attacked_model_name(parse("")) == "hf:a"
    assert flags.attacked_model_name(parse("--victim-encoder fare.pt")) == "hf:a + fare.pt"
