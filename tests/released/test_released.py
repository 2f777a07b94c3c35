"""What each release stored opens today, and its finished work is not done again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from paattack_plugin import Encoder, Prototypes, VEAttack, load_model, read_image
from paattack_plugin.cli import main
from paattack_plugin.evaluation import Pope, TransformersVictim, Vqa, evaluate, rescore, vetting
from paattack_plugin.images import open_image
from paattack_plugin.migrations.continuing import version_1_key
from paattack_plugin.runs.dataset import AdversarialDataset
from tests import annotations, tiny, tiny_vlms
from tests.evaluation.scripted import by_attack

PHOTO, ENCODER_SIZED = annotations.NAMES[:2]
MODEL = ["--model", "hf:model", "--precision", "fp32"]
ATTACK = ["attack", "photos", *MODEL, "--prototypes", "prototypes.safetensors", "--steps", "1,2", "--out"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent, tmp_path / "released"))


def stamps(*patterns):
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in Path().glob(pattern)}


def edit_settings(folder, **changes):
    path = Path(folder, "settings.json")
    stored = json.loads(path.read_text())
    version = changes.pop("format_version", stored["format_version"])
    path.write_text(json.dumps({**stored, "format_version": version, "settings": {**stored["settings"], **changes}}))


def test_prototype_file(capsys):
    prototypes, model = Prototypes.load("prototypes.safetensors"), load_model("hf:model")
    assert (prototypes.tokens.shape, prototypes.settings["k"]) == ((2, 16, 8), 2)
    prototypes.check_fits(Encoder(model), weights=True)
    with pytest.raises(ValueError, match="weights"):
        prototypes.check_fits(Encoder(tiny.lively(model, seed=1)), weights=True)
    assert prototypes.recognises(open_image("guidance/1.png"))
    assert not prototypes.recognises(open_image(f"photos/{PHOTO}"))
    before = stamps("prototypes.safetensors")
    assert main(["prototypes", "guidance", *MODEL, "--k", "2", "--out", "prototypes.safetensors"]) == 0
    assert "already holds" in capsys.readouterr().out
    assert stamps("prototypes.safetensors") == before


def test_attack_folder_continues_with_no_keep_size(capsys):
    before = stamps("attack/*/*")
    assert main([*ATTACK, "attack"]) == 2
    assert "Continue it with --no-keep-size" in capsys.readouterr().err
    assert main([*ATTACK, "attack", "--no-keep-size", "--processor", "resample=2"]) == 2
    assert "resample was 3, now 2" in capsys.readouterr().err
    tiny.write_images(Path("photos"), ["new.png"], seed=5)
    for _ in range(2):  # the second time, its settings have been brought up to date
        assert main([*ATTACK, "attack", "--no-keep-size"]) == 0
    assert stamps("attack/*/*").items() > before.items()
    assert list(AdversarialDataset(Path("attack")).rows()) == [PHOTO, ENCODER_SIZED, "new.png"]
    assert json.loads(Path("attack/settings.json").read_text())["format_version"] == 3


def test_keep_size_folder_redoes_only_the_photo_that_skipped_preprocessing():
    before = stamps("attack_keep_size/*/*.png")
    assert main([*ATTACK, "attack_keep_size"]) == 0
    redone = stamps("attack_keep_size/*/*.png").items() - before.items()
    assert [path.as_posix() for path, _ in redone] == [f"attack_keep_size/adversarial/{ENCODER_SIZED}.png"]


def test_a_folder_that_recorded_auto_keeps_the_precision_of_its_rows(capsys):
    edit_settings("attack", precision="auto")
    assert main([*ATTACK, "attack", "--no-keep-size", "--precision", "bf16"]) == 2
    assert "precision was fp32, now bf16" in capsys.readouterr().err
    assert main([*ATTACK, "attack", "--no-keep-size"]) == 0


@pytest.mark.parametrize(
    ("family", "flags", "refusal"),
    [
        ("smolvlm", ["--processor", "do_image_splitting=false"], "with --processor do_image_splitting=false"),
        ("qwen3_vl", [], "inner features"),
    ],
)
def test_a_folder_is_not_continued_by_another_attack(capsys, family, flags, refusal):
    model = tiny_vlms.save(family, Path(family))
    command = ["attack", "photos", "--model", model, "--attack", "veattack", "--steps", "1", "--out", "out"]
    assert main([*command, *flags]) == 0
    edit_settings("out", format_version=1, preprocessing=None)
    assert main(command) == 2
    assert refusal in capsys.readouterr().err
    assert not flags or main([*command, *flags]) == 0


def test_version_2_prototypes_and_attack_folder():
    Prototypes.load("version_2/prototypes.safetensors").check_fits(Encoder(load_model("hf:model")), weights=True)
    before = stamps("version_2/attack/*/*")
    assert main([*(part.replace("prototypes.", "version_2/prototypes.") for part in ATTACK), "version_2/attack"]) == 0
    assert stamps("version_2/attack/*/*") == before


def read(path):
    return (
        [json.loads(line) for line in Path(path).read_text().splitlines()]
        if path.endswith("l")
        else json.loads(Path(path).read_text())
    )


def assert_kept(old, new):
    assert [each for each in old if not any(other.items() >= each.items() for other in new)] == []


@pytest.mark.parametrize("out", ["evaluation", "version_2/evaluation"])
def test_an_evaluation_folder_opens_whole(out):
    old, lines = read(f"{out}/results.json"), read(f"{out}/answers.jsonl")
    images = stamps(f"{out}/images/*/*/*.png")
    results = rescore(out)
    for before, now in zip([old, *old.get("earlier_samples", ())], [results, *results["earlier_samples"]], strict=True):
        for key in {"rows", "averages", "comparisons"} & before.keys():
            assert_kept(before[key], now[key])
    assert_kept(lines, read(f"{out}/answers.jsonl"))
    assert results["settings"].items() >= old["settings"].items()
    assert (results["versions"], results["missing"]) == (old["versions"], {"files": [], "figures": []})
    assert (rescore(out), stamps(f"{out}/images/*/*/*.png")) == (results, images)


def test_version_1_attacks_that_its_last_command_left_out_are_found():
    old, lines = read("evaluation/results.json"), Path("evaluation/answers.jsonl").read_text().splitlines()
    without = {**old["settings"], "attacks": {"noise_eps2": old["settings"]["attacks"]["noise_eps2"]}}
    Path("evaluation/results.json").write_text(json.dumps({**old, "settings": without}))
    Path("evaluation/answers.jsonl").write_text("".join(f"{line}\n" for line in lines if '"attack": "pa"' not in line))
    assert_kept(old["rows"], rescore("evaluation")["rows"])
    assert len(read("evaluation/answers.jsonl")) == len(lines)


def test_an_interrupted_migration_starts_again():
    header = Path("version_2/evaluation/settings.json").read_bytes()
    results = rescore("version_2/evaluation")
    Path("version_2/evaluation/settings.json").write_bytes(header)
    assert rescore("version_2/evaluation") == results


def test_apgd_images_of_other_labels_are_no_longer_scored():
    assert "apgd" in by_attack(read("version_2/relabelled/results.json")["rows"], "adversarial")
    results = rescore("version_2/relabelled")
    assert list(by_attack(results["rows"], "adversarial")) == ["noise", "veattack"]
    assert results["missing"]["figures"][0].startswith("images/apgd_eps32")


class Function:
    def __init__(self, rule=lambda prompt: "yes" if "dog" in prompt else "no" if "car" in prompt else "dog"):
        self.rule, self.asked = rule, 0

    def __call__(self, images, prompts):
        self.asked += len(prompts)
        return list(map(self.rule, prompts))


def continued(out, model=None, **options):
    tasks = [Pope("pope.jsonl"), Vqa("q.json", "a.json")]
    options = {"prototypes": "prototypes.safetensors", "model_name": "hf:model", "precision": "fp32", **options}
    return evaluate("photos", model or load_model("hf:model"), tasks, out=out, **options)


def test_a_version_1_evaluation_continues_under_the_papers_protocol(monkeypatch):
    monkeypatch.setattr(vetting, "FIRST_CHECK", 1)
    old, images, function = read("evaluation/results.json"), stamps("evaluation/images/*/*/*"), Function()
    results = continued("evaluation", victims={"function": function}, keep_size=False, steps=(1, 2))
    assert stamps("evaluation/images/*/*/*") == images
    assert function.asked == 2 + 2 + 3  # a probe and a check for each task, and the grey image
    assert_kept(old["rows"], results["rows"])
    results = continued("evaluation", victims={"function": function}, keep_size=False, attacks=["veattack"], steps=1)
    assert_kept(old["rows"], results["rows"])
    assert list(by_attack(results["rows"], "srr", victim="function")) == ["noise", "pa", "veattack", "worst-case"]
    assert results["earlier_samples"] == []


def test_a_changed_function_is_not_given_its_version_1_answers():
    with pytest.raises(ValueError, match="no longer gives its stored answers"):
        continued("evaluation", victims={"function": Function(lambda prompt: "no")}, keep_size=False)


def test_version_1_answers_go_only_to_the_model_that_gave_them():
    model, key = load_model("hf:model"), read("evaluation/results.json")["settings"]["victims"]["hf:model"]

    class Own(TransformersVictim):
        pass

    plain, own = TransformersVictim(model), Own(model)
    assert version_1_key("hf:model", plain) is None  # which resizes and tiles
    plain.keep_size = own.keep_size = False
    assert (version_1_key("hf:model", plain), version_1_key("hf:model", own)) == (key, None)
    plain.processor.chat_template += " be brief"
    assert version_1_key("hf:model", plain) is None


def test_a_version_2_evaluation_continues_with_nothing_done_again(monkeypatch):
    # A victim's identity holds the release of transformers, as another may answer otherwise.
    for module in ("transformers.configuration_utils", "transformers.generation.configuration_utils"):
        monkeypatch.setattr(f"{module}.__version__", read("model/config.json")["transformers_version"])
    out, model = "version_2/evaluation", load_model("hf:model")
    model.generation_config.eos_token_id = [5, 6]
    old = read(f"{out}/results.json")
    rescore(out)
    before = stamps(f"{out}/images/*/*/*.png", f"{out}/answers/*/*")
    victims = {"hf:model": TransformersVictim(model), "function": Function()}
    options = {"attacks": ["pa", "apgd"], "steps": 3, "eps": 32 / 255, "prototypes": "version_2/prototypes.safetensors"}
    results = continued(out, model, victims=victims, **options)
    assert stamps(f"{out}/images/*/*/*.png", f"{out}/answers/*/*") == before
    assert_kept(old["rows"], results["rows"])
    assert len(results["rows"]) == len(old["rows"])


def test_saved_data_set():
    ((adversarial, labels, clean),) = VEAttack.load("saved.pt", load_clean_inputs=True)
    assert torch.equal(clean[0], read_image(f"photos/{ENCODER_SIZED}"))
    assert 0 < round(float((adversarial - clean).abs().max()) * 255) <= 4
    assert labels.tolist() == [3]
