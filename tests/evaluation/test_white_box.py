"""White-box figures in an evaluation: whose they are, and what `auto` leaves out."""

import json
from dataclasses import replace

import pytest
from PIL import ImageFilter

from paattack_plugin.cli import main
from paattack_plugin.evaluation import Classes, ClassifierVictim, evaluate, rescore
from paattack_plugin.evaluation.auto import WhiteBoxAuto
from paattack_plugin.evaluation.report import format_tables
from paattack_plugin.images import nearest_levels, to_tensor
from tests import tiny
from tests.evaluation.scripted import by_attack, classified, transcript


@pytest.fixture
def run(tmp_path, vit):
    tasks = [Classes(classified(tmp_path / "classes", vit, 8))]

    def run(*attacks, eps=8, **options):
        options = {"steps": 4, "precision": "fp32", "out": tmp_path / "out", "model_name": "vit", **options}
        return evaluate(None, vit, tasks, attacks=attacks, eps=eps / 255, **options)

    return run


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def test_auto_skips_what_is_broken_and_resumes(run, tmp_path):
    results = run("auto", "veattack-fast", eps=16)
    out, scores = tmp_path / "out", by_attack(results["rows"], "adversarial")
    assert scores["auto"] == scores["worst-case"] == 0 < scores["veattack-fast"] < 100
    entries = manifest(out / "images/auto_eps16")
    broken = {each["image"] for each in transcript(out) if each["attack"] != "auto" and not each["correct"]}
    assert {each["source"] for each in entries if each["gradients"] == 0} == broken
    assert by_attack(results["rows"], "gradients")["auto"] == sum(each["gradients"] for each in entries) / 8 > 0
    for each in entries:
        change = tiny.levels(out / "images/auto_eps16" / each["adversarial"]) - tiny.levels(
            out / "images/auto_eps16" / each["clean"]
        )
        assert abs(change).max() == each["linf_levels"] <= 16
    assert (run("auto", "veattack-fast", eps=16), results["checks"]) == (results, {})
    assert "No white-box attack ran" not in format_tables(results)


def test_without_a_white_box_attack_no_line_reads_as_the_robustness(run):
    table = format_tables(run("veattack", "attackvlm"))
    assert "worst-case (not white-box) 8/255 | encoder" in table
    assert "No white-box attack ran on classes" in table and "average" not in table


def test_a_larger_budget_starts_from_a_smaller_ones_survivors(run, tmp_path):
    run("auto", eps=1)
    run("auto", eps=6)
    survivors = {each["source"] for each in manifest(tmp_path / "out/images/auto_eps1") if each["stage"] == "survived"}
    attacked = {each["source"] for each in manifest(tmp_path / "out/images/auto_eps6") if each["gradients"]}
    assert attacked and attacked <= survivors and len(survivors) < 8


def test_the_curve_never_rises_whichever_budget_came_first(run, tmp_path):
    def weak(encoder, **options):
        class Idle(WhiteBoxAuto):
            def attack_questions(self, trials):
                for outcome in super().attack_questions(trials):
                    yield replace(outcome, levels=nearest_levels(to_tensor(outcome.trial.image)))

        return Idle(encoder, **options)

    for attacks, eps in (({"auto": weak}, 16), (["auto"], 8)):
        tasks = [Classes(tmp_path / "classes")]
        results = evaluate(None, tiny.vit(), tasks, attacks=attacks, eps=eps / 255, steps=4, out=tmp_path / "out")
    smaller, larger = (row["adversarial"] for row in results["rows"] if row["attack"] == "auto")
    assert larger == smaller < 100


@pytest.mark.parametrize("attack", ["apgd", "auto"])
def test_each_victim_that_holds_the_model_gets_its_own_attack(run, vit, attack):
    first = run(attack, victims={"a": vit})["rows"]
    victims = {"b": ClassifierVictim(vit, labels=list("01234")), "other": tiny.vit(seed=1)}
    rows = run(attack, victims=victims)["rows"]
    assert rows[:2] == first
    own = {row["victim"]: row["folder"] for row in rows if row["threat"] == "white-box"}
    assert own.keys() == {"a", "b"} and own["a"] != own["b"]
    assert {row["threat"] for row in rows if row["victim"] == "other"} == {"control", "transfer"}


def test_a_victim_that_blurs_unseen_is_refused_a_white_box_figure(run, vit, tmp_path):
    class Blurring(ClassifierVictim):
        def answer(self, images, *rest):
            return super().answer([image.filter(ImageFilter.BLUR) for image in images], *rest)

    for attack in ("apgd", "auto"):
        with pytest.raises((TypeError, ValueError), match="defence"):
            run(attack, victims={"blurring": Blurring(vit)})
    assert not (tmp_path / "out/images").exists()
    assert by_attack(run("veattack", victims={"blurring": Blurring(vit)})["rows"], "threat")["veattack"] == "transfer"


def test_a_check_that_fires_is_stored_and_printed(run, vit, tmp_path):
    vit.head.register_forward_hook(lambda _module, _inputs, logits: (logits * 1e3).round() / 1e3)
    results = run("auto", eps=1)
    (name,) = (name for name in results["checks"] if "zero" in name)
    assert results["rows"][-1]["signs"][name] > 0
    assert f"Check {name} fired on" in format_tables(results) and results["checks"][name] in format_tables(results)
    assert rescore(tmp_path / "out")["checks"] == results["checks"]
    assert main(["report", str(tmp_path / "out"), "--fail-under=1"]) == 2
    with pytest.raises(RuntimeError, match="not really attacked"):
        WhiteBoxAuto(vit, 1 / 255, steps=2)(x := tiny.images(1), vit(tiny.normalize(x)).argmax(1))


def test_a_survivor_behind_a_defence_with_no_gradient_is_flagged(run):
    results = run("auto", eps=1, defence=lambda x: (x * 63).round() / 63)
    assert "identity-gradient" in results["checks"]
