"""Whatever else a folder has seen, a command's figures are those of a fresh folder, and they stay."""

import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paattack_plugin.evaluation import Classes, evaluate, rescore
from paattack_plugin.evaluation.report import format_tables
from tests import tiny
from tests.evaluation.scripted import all_rows, classified, figure


class Command(NamedTuple):
    model: str = "base"
    attack: str = "veattack"
    steps: int = 2
    labels: str = "right"
    limit: int | None = None
    defence: str | None = None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    models = {"base": tiny.vit(), "tuned": tiny.vit()}
    models["tuned"].blocks[-1].mlp.fc2.weight.data *= 0.9
    photos = classified(tmp_path_factory.mktemp("photos"), models["base"], 5)
    right = [{"image": path.name, "label": path.parent.name} for path in sorted(photos.glob("*/*"))]
    labels = {"right": right, "corrected": [{**right[0], "label": str((int(right[0]["label"]) + 1) % 5)}, *right[1:]]}

    def run(command, out):
        options = {name: getattr(command, name) for name in ("steps", "limit", "defence")}
        options |= {"attacks": [command.attack], "eps": 8 / 255, "model_name": command.model, "out": out}
        # Batches of one, as a batch's size changes the rounding.
        tasks = [Classes(labels[command.labels])]
        return evaluate(photos, models[command.model], tasks, precision="fp32", batch_size=1, **options)

    return run


@pytest.fixture(scope="module")
def fresh(run, tmp_path_factory):
    return cache(lambda command: [*map(figure, run(command, tmp_path_factory.mktemp("fresh"))["rows"])])


def test_five_commands_in_two_orders_give_the_tables_of_five_fresh_folders(run, fresh, tmp_path):
    commands = [Command(), Command(steps=3), Command(attack="apgd"), Command("tuned"), Command("tuned", "apgd")]
    one, other = ([run(each, tmp_path / str(order)) for each in commands[::order]][-1] for order in (1, -1))
    assert format_tables(one) == format_tables(other)
    rows = [*map(figure, one["rows"])]
    assert all(row in rows for command in commands for row in fresh(command))
    compared = {each["attack"]: each for each in one["victim_comparisons"]}
    assert list(compared) == ["clean", "veattack (steps 2)", "apgd"]
    apgd = {row["attacked"]: row["adversarial"] for row in rows if row["attack"] == "apgd"}
    assert compared["apgd"]["difference"] == apgd["tuned"] - apgd["base"]
    assert "| tuned | base   | classes | apgd 8/255" in format_tables(one)
    assert r"tuned & base & classes & apgd 8/255" in (tmp_path / "1/results.tex").read_text()


def test_a_model_under_its_bases_name_is_told_apart(tmp_path):
    tasks = [Classes(classified(tmp_path / "photos", tiny.vit(), 3))]
    for seed in (0, 1):
        results = evaluate(None, tiny.vit(seed=seed), tasks, attacks=["veattack"], steps=1, out=tmp_path / "out")
    assert len({row["victim"] for row in results["rows"]}) == len({row["attacked"] for row in results["rows"]}) == 2
    assert all(row["victim"] == row["attacked"] for row in results["rows"]) and results["victim_comparisons"]


COMMANDS = st.sampled_from(
    [
        *(
            Command(attack=attack, labels=labels)
            for attack in ("veattack", "apgd")
            for labels in ("right", "corrected")
        ),
        Command(steps=3),
        Command("tuned"),
        Command(attack="apgd", limit=3),
        Command(defence="bits:5"),
    ]
)
LOSSES = st.tuples(
    st.sampled_from(["images/*", "images/*/*/*", "images/*/manifest.jsonl", "store/photos/*"]), st.integers(0, 99)
)


@settings(max_examples=10)
@given(st.lists(COMMANDS | LOSSES, min_size=2, max_size=5), COMMANDS)
def test_every_figure_that_still_has_its_files_is_there(run, fresh, steps, first):
    with tempfile.TemporaryDirectory() as folder:
        out, owed = Path(folder), []
        for step in [first, *steps]:
            if isinstance(step, Command):
                results = run(step, out)
                owed += [(row, next(r["folder"] for r in all_rows(results) if figure(r) == row)) for row in fresh(step)]
            elif found := sorted(out.glob(step[0])):
                lost = found[step[1] % len(found)]
                shutil.rmtree(lost) if lost.is_dir() else lost.unlink()
                if step[0] == "images/*" or lost.parent.name == "records" or lost.suffix == ".jsonl":
                    owed = [(row, place) for row, place in owed if not lost.is_relative_to(out / place)]
            rows = [*map(figure, all_rows(rescore(out)))] if owed else []
            assert [row for row, _ in owed if row not in rows] == []
