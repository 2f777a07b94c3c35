"""Nothing is lost or mixed when several commands share a folder."""

import shutil

import pytest
import torch

from paattack_plugin import CentroidAttack, Encoder, SignNoise, files
from paattack_plugin.attacks.guided import GuidedAttack
from paattack_plugin.evaluation import Pope, Victim, Vqa, rescore
from paattack_plugin.evaluation.report import format_tables
from tests import annotations, tiny
from tests.annotations import NAMES
from tests.evaluation.scripted import GREEN, RED, Setting, by_attack, figure, fooled_by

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
    assert len(list((setting.out / "store/runs").iterdir())) == 2


def test_other_steps_add_rows(setting):
    first = setting.run(setting.victim())["rows"][1]
    rows = setting.run(setting.victim(), steps=3)["rows"]
    assert [(row["label"], row["steps"]) for row in rows[1:3]] == [("veattack (steps 2)", 2), ("veattack (steps 3)", 3)]
    assert (figure(rows[1]), rows[1]["folder"]) == (figure(first), "images/veattack_eps2")


def test_figures_of_the_single_centroid_stay_beside_those_of_local_ones(setting, prototypes, monkeypatch):
    options = {"attacks": ["centroid"], "prototypes": prototypes}
    with monkeypatch.context() as patch:  # the settings that release 0.2 stored
        patch.setattr(CentroidAttack, "settings", lambda own: {**GuidedAttack.settings(own), "centroid_weight": 2.5})
        first = setting.run(setting.victim(), **options)["rows"][1]
    rows = {row["label"]: row for row in setting.run(setting.victim(), **options)["rows"]}
    old, new = rows["centroid (centroid_weight 2.5)"], rows["centroid (bandwidth 0.2, centroids 256, softness 0.12)"]
    assert (figure(old), old["folder"]) == (figure(first), first["folder"]) and new["folder"] != old["folder"]


def test_each_clean_image_is_kept_once_and_each_file_is_hashed_once(setting, victim, monkeypatch):
    options = {"attacks": {"red": RED, "green": GREEN}}
    setting.run(victim, **options)
    assert len({path.stat().st_ino for path in setting.out.glob("images/*/clean/*")}) == len(NAMES)
    hashed, sha256 = [], files.sha256
    monkeypatch.setattr(files, "sha256", lambda content: hashed.append(content) or sha256(content))
    setting.run({"new": victim}, **options)
    pictures = [content for content in hashed if content.startswith(b"\x89PNG")]
    assert len(pictures) == len(set(pictures)) == 4 * len(NAMES)
    hashed.clear()
    rescore(setting.out)
    assert not any(content.startswith(b"\x89PNG") for content in hashed)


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
    assert (
        r" & green & transfer & 0 & 66.7 {\scriptsize[0.0, 100.0]} & -- & -- \\"
        in (setting.out / "results.tex").read_text()
    )


def test_samples_are_kept_apart(setting, victim):
    setting.run(victim, attacks={"red": RED}, limit=2)
    results = setting.run(victim, attacks={"green": GREEN})
    assert by_attack(results["rows"], "images") == {"noise": 4, "green": 4}
    assert by_attack(results["earlier_samples"][0]["rows"], "images") == {"noise": 2, "red": 2}
    assert "brittle, on earlier sample 1" in format_tables(results)
    whole = setting.run(victim, attacks={"red": RED})
    assert whole["rows"][-1]["adversarial"] == 25
    assert whole["earlier_samples"] == results["earlier_samples"]
    assert setting.run(victim, attacks={"red": RED}, limit=1)["earlier_samples"][0]["rows"] == whole["rows"]


def pope_on(thing, answer):
    return Pope([{"image": name, "question": f"Is there a {thing}?", "answer": answer} for name in NAMES])


def test_other_questions_leave_the_earlier_ones_and_their_victims(setting, victim):
    first = setting.run({"a": victim, "b": victim}, tasks=[pope_on("dog", "yes")], attacks={"red": RED})
    second = setting.run({"a": victim}, tasks=[pope_on("car", "no")], attacks={"red": RED})
    assert second["earlier_samples"][0]["rows"] == first["rows"]
    assert {row["victim"] for row in second["rows"]} == {"a"}


@pytest.mark.parametrize("order", [1, -1])
def test_pictures_from_annotations_and_photos_share_a_folder(setting, victim, order):
    rows = [{"image": (setting.photos / n).read_bytes(), "question": "A dog?", "answer": "yes"} for n in NAMES]
    for task in [Pope(rows), Vqa(*annotations.vqa(setting.root))][::order]:
        results = setting.run(victim, tasks=[task], attacks={"red": RED})
    assert by_attack(results["averages"], "tasks")["red"] == ["pope", "vqa"]
    assert by_attack(results["rows"], "adversarial", task="vqa")["red"] == 50


@pytest.mark.parametrize("lost", ["images/red_eps2/adversarial/*11*", "store/photos/*", "images/red_eps2/clean/*"])
def test_a_missing_file_is_named_and_made_again(setting, victim, lost):
    whole = setting.run(victim, attacks={"red": RED, "green": GREEN})
    content = {path: path.read_bytes() for path in setting.out.glob(lost)}
    for path in content:
        path.unlink()
    results = rescore(setting.out)
    assert results["rows"] == whole["rows"]
    assert results["missing"]["files"] and results["missing"]["files"][0] in format_tables(results)
    assert {setting.out / name for name in results["missing"]["files"]} <= content.keys()
    results = setting.run(victim, attacks={"red": RED})
    assert [*map(figure, results["rows"])] == [*map(figure, whole["rows"])]
    assert (results["missing"]["files"], content) == ([], {path: path.read_bytes() for path in content})


def test_a_figure_that_cannot_be_given_is_named_and_a_deleted_attack_is_dropped(setting, victim):
    setting.run(victim, attacks={"red": RED, "green": GREEN})
    shutil.rmtree(setting.out / "images/red_eps2/records")
    (setting.out / "images/red_eps2/manifest.jsonl").unlink()
    assert "No figure: brittle on vqa, under red_eps2, lacks the attacked" in format_tables(rescore(setting.out))
    shutil.rmtree(setting.out / "images/red_eps2")
    results = rescore(setting.out)
    assert ([row["attack"] for row in results["rows"]], results["missing"]["figures"]) == (["noise", "green"], [])


@pytest.mark.parametrize("lost", ["images/red_eps2/settings.json", "store/runs/000001.json"])
def test_an_attack_that_has_lost_its_record_is_named_and_can_be_repeated(setting, victim, lost):
    whole = setting.run(victim, attacks={"red": RED})["rows"]
    setting.run(victim, (Pope,), attacks={"green": GREEN}, limit=1, seed=1)
    (setting.out / lost).unlink()
    (setting.out / "settings.json").write_text("")
    assert any(each.startswith("images/red_eps2 has lost") for each in rescore(setting.out)["missing"]["figures"])
    assert "images/red\\_eps2 has lost" in (setting.out / "results.tex").read_text()
    assert [*map(figure, setting.run(victim, attacks={"red": RED})["rows"])] == [*map(figure, whole)]


def test_edited_code_of_the_users_own_is_not_given_the_old_images(setting, victim):
    def attack_on(channel):
        class Own(SignNoise):
            def perturb(self, session, clean, *_):
                return self._unstepped(clean + self.eps * (torch.arange(3) == channel).view(3, 1, 1))

        return lambda encoder, eps, **_: Own(encoder, eps)

    for channel in (0, 0, 1):
        rows = setting.run(victim, attacks={"own": attack_on(channel)})["rows"]
    assert [row["adversarial"] for row in rows] == [100, 50, 50, 25]
    vit, folders = setting.model, []
    for start in (1, 1, 0):
        shape = {"size": 32, "grid": 4, "mean": tiny.MEAN, "std": tiny.STD}
        setting.model = Encoder.custom(vit, tokens=lambda m, x, n=start: m.forward_features(x)[:, n : n + 16], **shape)
        setting.run(victim, out=setting.root / "custom")
        folders.append(len(list(setting.root.glob("custom/images/veattack*"))))
    assert folders == [1, 1, 2]


def test_two_encoders_never_share_a_worst_case(setting, victim):
    setting.run(victim, attacks={"red": RED}, model_name="base")
    shutil.rmtree(setting.out / "images/noise_eps2")
    setting.model.norm.weight.data *= 1.5  # no weight changes its sign
    results = setting.run(victim, attacks={"green": GREEN}, model_name="tuned")
    assert {row["label"] for row in results["rows"]} == {"noise on tuned", "red on base", "green on tuned"}
    assert by_attack(results["rows"], "attacked") == {"noise": "tuned", "red": "base", "green": "tuned"}


def test_an_attack_on_a_photo_that_has_changed_is_not_compared_with_the_new_one(setting):
    def victim(images, prompts):
        return ["dog"] * len(prompts)

    setting.run(victim, attacks={"red": RED})
    tiny.write_images(setting.photos, NAMES[:1], seed=7)
    results = setting.run(victim, attacks={"green": GREEN})
    assert [row["attack"] for row in results["rows"]] == ["noise", "green"]
    assert [row["attack"] for row in results["earlier_samples"][0]["rows"]] == ["noise", "red"]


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
    earlier = [row for row in first["rows"] if row["victim"] == "brittle"]
    assert sorted(results["earlier_samples"][0]["rows"], key=str) == sorted(earlier, key=str)


@pytest.mark.parametrize("change", [{"keep_size": False}, {"max_side": 24}, {"seed": 1}])
def test_another_protocol_gets_a_table_of_its_own(setting, change):
    def victim(images, prompts):
        return ["dog"] * len(prompts)

    first = setting.run(victim)
    results = setting.run(victim, eps=4 / 255, **change)
    assert (results["earlier_samples"][0]["rows"], cells(results) & cells(first)) == (first["rows"], set())
    assert results["settings"].items() >= change.items()
    assert f"differs from the latest in {next(iter(change))}." in format_tables(results)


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


def test_another_source_folder_reuses_the_photos_that_are_the_same(setting, victim):
    first = setting.run(victim)
    setting.photos = tiny.write_images(shutil.copytree(setting.photos, setting.root / "more"), ["extra.png"])
    assert setting.run(victim) == first
