import json

import numpy as np
import pytest

from paattack_plugin import Encoder, Prototypes
from paattack_plugin.evaluation import Captions, Pope, Vqa, evaluate
from paattack_plugin.evaluation.table import format_tables
from paattack_plugin.images import open_image
from tests import annotations, tiny
from tests.annotations import NAMES


class Brittle:
    """Right about every clean image and about the first one however it is changed; otherwise it says `wrong`."""

    def __init__(self, folder, model, wrong="no"):
        self.clean = [np.asarray(Encoder(model).frame(open_image(folder / name))).astype(int) for name in NAMES]
        self.wrong = wrong
        self.asked = 0

    def __call__(self, images, prompts):
        self.asked += len(prompts)
        return [self.answer(np.asarray(image), prompt) for image, prompt in zip(images, prompts, strict=True)]

    def answer(self, pixels, prompt):
        changes = [np.abs(pixels - clean).max() for clean in self.clean]
        if min(changes) > 0 and np.argmin(changes) > 0:
            return self.wrong
        return "dog" if "animal" in prompt else "yes" if "dog" in prompt else "no"


@pytest.fixture
def folder(tmp_path):
    return tiny.write_images(tmp_path / "photos", NAMES)


@pytest.fixture
def run(folder, vit, tmp_path):
    def run(victim, kinds=(Vqa,), **options):
        tasks = [kind(*getattr(annotations, kind.name)(tmp_path)) for kind in kinds]
        options = {"attacks": ["veattack"], "steps": 2, "out": tmp_path / "out", **options}
        return evaluate(folder, vit, tasks, victims={"brittle": victim}, **options)

    return run


def test_scores(run, folder, vit, tmp_path):
    results = run(Brittle(folder, vit), (Vqa, Pope, Captions), eps=[2.5 / 255])
    assert results == json.loads((tmp_path / "out/results.json").read_text())
    assert [row["attack"] for row in results["rows"]] == ["noise"] * 3 + ["veattack"] * 3
    vqa, pope, captions = results["rows"][3:]
    expected = {"victim": "brittle", "clean": 100, "adversarial": 25, "srr": 0.75, "images": 4, "steps": 2}
    assert vqa.items() >= {**expected, "eps": 2 / 255, "linf": 2 / 255, "task": "vqa"}.items()
    assert vqa["interval"] == [0.25, 1]
    assert (pope["adversarial"], pope["yes_share"], pope["clean_yes_share"]) == (40, 1 / 8, 0.5)
    assert (captions["clean"], captions["srr"], captions["interval"]) == (0, None, None)
    assert results["averages"][1]["srr"] == pytest.approx((0.75 + 0.6) / 2)
    assert "undefined" in format_tables(results)
    assert len((tmp_path / "out/answers.jsonl").read_text().splitlines()) == 3 * (4 + 8 + 4)


def test_only_new_work_is_done(run, folder, vit, tmp_path):
    victim = Brittle(folder, vit)
    first = run(victim)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*.png")}
    assert run(victim) == first
    assert victim.asked == 3 * 4
    run(victim, (Vqa, Pope), attacks=["veattack", "attackvlm"])
    assert victim.asked == 4 * (4 + 8)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    with pytest.raises(ValueError, match=r"steps was \[2\], now \[3\]"):
        run(victim, steps=3)


def test_answers_survive_a_crash(run, folder, vit):
    victim = Brittle(folder, vit)
    with pytest.raises(TypeError, match="list of 2 strings"):
        run(lambda images, prompts: victim(images, prompts) if victim.asked < 6 else None, answer_batch_size=2)
    assert run(victim)["rows"][1]["srr"] == 0.75
    assert victim.asked == 3 * 4


def test_limit_is_a_seeded_sample_that_grows_by_adding(run, folder, vit, tmp_path):
    def chosen(limit, seed):
        out = tmp_path / f"out {limit} {seed}"
        run(Brittle(folder, vit), limit=limit, seed=seed, out=out)
        return frozenset(json.loads(line)["image"] for line in (out / "answers.jsonl").read_text().splitlines())

    assert len(chosen(2, 0)) == 2
    assert chosen(2, 0) < chosen(3, 0)
    assert len({chosen(2, seed) for seed in range(6)}) > 1


def test_guidance_and_damaged_images_are_left_out(run, folder, vit, tmp_path, capsys):
    victim, guidance = Brittle(folder, vit), tiny.write_images(tmp_path / "guidance", ["a.png", "b.png"], seed=5)
    open_image(folder / NAMES[1]).save(guidance / "renamed.png")
    (folder / NAMES[2]).write_bytes(b"damaged")
    results = run(victim, attacks=["pa"], prototypes=Prototypes.build(vit, guidance, k=2))
    assert results["left_out"] == {"guidance": [NAMES[1]], "unreadable": [NAMES[2]]}
    assert {row["images"] for row in results["rows"]} == {2}
    assert "Left out 1 guidance" in capsys.readouterr().err


def test_report_is_self_contained_and_keeps_text_as_text(run, folder, vit, tmp_path):
    victim = Brittle(folder, vit, wrong="<script>alert(1)</script>")
    (folder / "<b>").mkdir()
    (folder / NAMES[0]).rename(folder / "<b>" / NAMES[0])
    run(victim)
    page = (tmp_path / "out/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert f"&lt;b&gt;/{NAMES[0]}" in page
    assert page.count("src=") == page.count('src="data:image/') == 3 * 4
