"""Nothing is lost or mixed when several commands share a folder."""

import json
import shutil
from pathlib import Path

import pytest

from paattack_plugin import load_model
from paattack_plugin.evaluation import Pope, Victim, Vqa, evaluate, rescore
from paattack_plugin.evaluation.table import format_tables
from tests import annotations, tiny
from tests.annotations import NAMES
from tests.evaluation.scripted import GREEN, RED, Setting, by_attack, fooled_by

RELEASED = Path(__file__).parents[1] / "released"
OUTPUTS = ("results.json", "results.csv", "results.tex", "answers.jsonl", "report.html")


@pytest.fixture
def setting(tmp_path):
    return Setting(tmp_path)


@pytest.fixture
def victim(setting):
    return setting.victim(holds=fooled_by({0, 1}, {1, 2}))


def cells(results):
    return {(row["victim"], row["attack"], round(row["eps"] * 255), row["task"]) for row in results["rows"]}


def test_only_new_work_is_done(setting):
    victim = setting.victim()
    first = setting.run(victim)
    written = {path: path.stat().st_mtime_ns for path in setting.out.rglob("*.png")}
    assert len(victim.seen) == 1 + 3 * 4 + 1  # the probe, three versions of each photo, and the grey image
    assert setting.run(victim) == first
    setting.run(victim, (Vqa, Pope), attacks=["veattack", "attackvlm"])
    assert written == {path: path.stat().st_mtime_ns for path in written}
    with pytest.raises(ValueError, match="steps was '2,', now '3,'"):
        setting.run(victim, steps=3)


def test_earlier_attacks_budgets_victims_and_tasks_stay(setting, victim):
    setting.run({"a": victim}, attacks={"red": RED})
    results = setting.run({"a": victim}, attacks={"green": GREEN})
    assert by_attack(results["rows"], "adversarial") == {"noise": 100, "red": 50, "green": 50, "worst-case": 25}
    before = cells(results)
    results = setting.run({"b": victim}, (Pope,), attacks={"red": RED}, eps=4 / 255)
    at_2 = {("b", attack, 2, "pope") for attack in ("noise", "red", "green", "worst-case")}
    assert cells(results) == before | at_2 | {("b", "noise", 4, "pope"), ("b", "red", 4, "pope")}
    assert results["earlier_samples"] == []
    written = {name: (setting.out / name).read_bytes() for name in OUTPUTS}
    for name in OUTPUTS:
        (setting.out / name).unlink()
    shutil.rmtree(setting.photos)
    assert rescore(setting.out) == results
    assert written == {name: (setting.out / name).read_bytes() for name in OUTPUTS}


def test_an_average_over_fewer_tasks_says_so(setting, victim):
    setting.run(victim, attacks={"red": RED})
    results = setting.run(victim, (Pope,), attacks={"green": GREEN})
    assert by_attack(results["averages"], "tasks")["green"] == ["pope"]
    assert "(pope only)" in format_tables(results)
    assert r" & green & -- & 66.7 & -- \\" in (setting.out / "results.tex").read_text()


def test_samples_are_kept_apart(setting, victim):
    setting.run(victim, attacks={"red": RED}, limit=2)
    results = setting.run(victim, attacks={"green": GREEN})
    assert by_attack(results["rows"], "images") == {"noise": 4, "green": 4}
    assert by_attack(results["earlier_samples"][0]["rows"], "images") == {"noise": 2, "red": 2, "green": 2} | {
        "worst-case": 2
    }
    assert "brittle, on earlier sample 1" in format_tables(results)
    whole = setting.run(victim, attacks={"red": RED})
    assert (whole["rows"][-1]["adversarial"], whole["earlier_samples"]) == (25, [])
    assert setting.run(victim, attacks={"red": RED}, limit=1)["earlier_samples"][0]["rows"] == whole["rows"]


def test_an_attack_on_a_photo_that_has_changed_is_not_compared_with_the_new_one(setting):
    def victim(images, prompts):
        return ["dog"] * len(prompts)

    setting.run(victim, attacks={"red": RED})
    tiny.write_images(setting.photos, NAMES[:1], seed=7)
    results = setting.run(victim, attacks={"green": GREEN})
    assert [row["attack"] for row in results["rows"]] == ["noise", "green"]
    assert [row["attack"] for row in results["earlier_samples"][0]["rows"]] == ["red"]


def test_a_changed_victim_does_not_share_a_table_with_its_earlier_self(setting):
    class Constant(Victim):
        def __init__(self, word):
            self.word = word

        def answer(self, images, questions, max_new_tokens):
            return [self.word] * len(questions)

        def identity(self):
            return {"word": self.word}

    first = setting.run({"brittle": Constant("yes"), "same": Constant("no")}, (Vqa, Pope))
    results = setting.run(Constant("no"), (Pope,))
    assert {(row["task"], row["clean"]) for row in results["rows"] if row["victim"] == "brittle"} == {("pope", 0)}
    assert results["earlier_samples"][0]["rows"] == [row for row in first["rows"] if row["victim"] == "brittle"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"keep_size": False}, "--keep-size"), ({"max_side": 24}, "max_side"), ({"precision": "bf16"}, "precision")],
)
def test_another_budget_cannot_bring_another_protocol(setting, victim, change, message):
    setting.run(victim)
    with pytest.raises(ValueError, match=message):
        setting.run(victim, eps=4 / 255, **change)


def test_an_interrupted_run_can_be_reported_and_finished(setting, victim):
    class Interrupted(GREEN.func):
        def perturb(self, *_):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        setting.run(victim, attacks={"red": RED, "green": lambda *args, **options: Interrupted(1, *args, **options)})
    assert by_attack(rescore(setting.out)["rows"], "adversarial") == {"noise": 100, "red": 50}


def test_a_task_is_never_scored_again_by_another_class(setting, victim):
    class Halved(Pope):
        def score(self, total):
            return super().score(total) / 2

    task = Halved(*annotations.pope(setting.root))
    results = setting.run(victim, tasks=[task])
    with pytest.raises(ValueError, match="only your own code can score"):
        rescore(setting.out)
    assert rescore(setting.out, [task]) == results


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def test_a_version_1_folder_opens_whole(released):
    out = released / "evaluation"
    old, lines = json.loads((out / "results.json").read_text()), (out / "answers.jsonl").read_text().splitlines()
    # Version 1 described its last command alone, so pa is left only in images/ and answers/.
    without = {**old["settings"], "attacks": {"noise_eps2": old["settings"]["attacks"]["noise_eps2"]}}
    (out / "results.json").write_text(json.dumps({**old, "settings": without}))
    (out / "answers.jsonl").write_text("".join(f"{line}\n" for line in lines if '"attack": "pa"' not in line))
    results = rescore(out)
    for key in ("rows", "averages"):
        assert all(new.items() >= each.items() for each, new in zip(old[key], results[key], strict=True))
    assert results["settings"].items() >= old["settings"].items()
    assert results["versions"] == old["versions"]
    assert len((out / "answers.jsonl").read_text().splitlines()) == len(lines)
    assert rescore(out) == results


def test_a_version_1_folder_continues_under_the_papers_protocol(released):
    out, model = released / "evaluation", load_model(f"hf:{released / 'model'}")
    old = cells(json.loads((out / "results.json").read_text()))

    def function(images, prompts):
        return ["yes" if "dog" in prompt else "no" if "car" in prompt else "dog" for prompt in prompts]

    options = {"victims": {"function": function}, "attacks": ["veattack"], "steps": 1, "precision": "fp32", "out": out}
    arguments = (
        released / "photos",
        model,
        [Pope(released / "pope.jsonl"), Vqa(released / "q.json", released / "a.json")],
    )
    with pytest.raises(ValueError, match="--no-keep-size"):
        evaluate(*arguments, eps=4 / 255, **options)
    results = evaluate(*arguments, keep_size=False, **options)
    assert cells(results) >= old | {("function", "veattack", 2, "pope"), ("function", "worst-case", 2, "pope")}


def test_a_changed_function_is_noticed_on_a_new_task_too(tmp_path):
    setting = Setting(tmp_path)
    setting.run(setting.victim(), (Pope,))
    with pytest.raises(ValueError, match="no longer gives its stored answers"):
        setting.run(lambda images, prompts: ["dog"] * len(prompts), (Vqa,))


@pytest.mark.parametrize(("answer", "message"), [("", "unreadable"), ("cat", "All 12 answers .* are wrong")])
def test_a_useless_victim_stops_the_run_and_can_be_mended(answer, message, tmp_path):
    setting = Setting(tmp_path)
    task = Vqa([{"image": name, "question": f"{n}: what animal?", "answer": "dog"} for name in NAMES for n in "abc"])
    with pytest.raises(ValueError, match=message):
        setting.run(lambda images, prompts: [answer] * len(prompts), tasks=[task])
    assert not (setting.out / "images").exists()
    assert setting.run(setting.victim(), tasks=[task])["rows"][0]["clean"] == 100


def test_a_worst_case_says_where_it_covers_fewer_attacks(tmp_path):
    setting = Setting(tmp_path)
    setting.run(setting.victim(), (Vqa, Pope), attacks={"red": RED, "green": GREEN}, limit=2)
    results = setting.run(setting.victim(), (Pope,), attacks={"red": RED}, limit=4)
    assert "On pope, worst-case 2/255 covers noise, red." in format_tables(results)
    worst = [row for row in results["rows"] if "attacks" in row and row["task"] == "pope"]
    assert [row["published_rule_f1"] for row in worst] == [None]


def test_a_second_source_folder_is_refused_even_if_it_holds_the_first(tmp_path):
    setting = Setting(tmp_path)
    victim = setting.victim()
    setting.run(victim)
    setting.photos = tiny.write_images(shutil.copytree(setting.photos, tmp_path / "more"), ["extra.png"])
    with pytest.raises(ValueError, match="other files too"):
        setting.run(victim)
