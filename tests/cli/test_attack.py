import json
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from paattack_plugin import Prototypes
from tests import tiny

NAMES = ["a.jpg", "a.png", "trip/a.JPG", "旅 行/é.webp"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]


@pytest.fixture
def photos(tmp_path):
    return tiny.write_images(tmp_path / "photos", NAMES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(photos, out, llava_name, prototype_file):
    return ["attack", photos, "--model", llava_name, "--prototypes", prototype_file, "--steps", "2,3", "--out", out]


def manifest(out):
    return {row["source"]: row for row in map(json.loads, (out / "manifest.jsonl").read_text().splitlines())}


def stamps(out):
    return {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("eps", "levels"), [("4/255", 4), ("0.0157", 4), ("2.5/255", 2)])
def test_the_budget_holds_in_the_files(paattack, command, out, eps, levels):
    assert paattack(*command, "--eps", eps)[0] == 0
    assert list(manifest(out)) == NAMES
    for name, row in manifest(out).items():
        clean, adversarial = (tiny.levels(out / kind / f"{name}.png") for kind in ("clean", "adversarial"))
        assert clean.shape == (40, 48, 3)
        assert np.abs(adversarial - clean).max() == levels == round(row["linf"] * 255)
        assert row["prototype"] in range(3)
        assert 0 < row["cosine"] < 1
    stored = json.loads((out / "settings.json").read_text())
    assert (stored["settings"]["eps"], stored["versions"]["torch"].split("+")[0]) == (
        levels / 255,
        torch.__version__.split("+")[0],
    )


def test_the_manifest_names_the_precision_that_auto_chose(paattack, command, out, tmp_path):
    def digests(folder):
        return [row["adversarial_sha256"] for row in manifest(folder).values()]

    paattack(*command, "--device", "cpu")
    (chosen,) = {row["precision"] for row in manifest(out).values()}
    for precision in ("fp32", "bf16"):
        paattack(*command, "--device", "cpu", "--precision", precision, "--out", tmp_path / precision)
        assert {row["precision"] for row in manifest(tmp_path / precision).values()} == {precision}
        assert (digests(tmp_path / precision) == digests(out)) == (precision == chosen)


def test_keep_size_and_figures_for_a_finished_run(paattack, command, photos, out):
    tiny.write_images(photos, ["tall.bmp"], (70, 35))
    assert paattack(*command, "--keep-size")[0] == 0
    assert np.array_equal(tiny.levels(out / "clean/tall.bmp.png"), tiny.levels(photos / "tall.bmp"))
    assert tiny.levels(out / "adversarial/tall.bmp.png").shape == (70, 35, 3)
    assert paattack(*command, "--keep-size", "--figures")[0] == 0
    assert {path.suffixes[-2] for path in (out / "figures").glob("tall*")} == {".images", ".weights", ".objective"}


def test_damaged_images_are_named_and_the_rest_are_done(paattack, command, photos, out):
    (photos / "bad.jpg").write_bytes(b"not a photo")
    (photos / "gone.png").symlink_to(photos / "nowhere.png")
    tiny.write_images(photos, ["x" * 250 + ".png"])
    status, _, errors = paattack(*command)
    assert status == 1
    assert "shorten it" in errors
    assert "bad.jpg: damaged" in errors
    assert "broken link" in errors
    assert list(manifest(out)) == NAMES


def test_rerun_redoes_only_what_changed(paattack, command, photos, out):
    paattack(*command)
    before = stamps(out)
    assert paattack(*command)[0] == 0
    assert stamps(out) == before
    tiny.write_images(photos, ["a.png"], seed=3)
    (out / "adversarial/a.jpg.png").write_bytes(b"cut short")
    paattack(*command)
    redone = {path.relative_to(out).as_posix() for path, stamp in stamps(out).items() if stamp != before[path]}
    assert {name for name in redone if name.endswith(".png")} == {
        "clean/a.png.png",
        "adversarial/a.png.png",
        "adversarial/a.jpg.png",
    }


@pytest.mark.parametrize(
    ("flags", "named"),
    [(["--eps", "2/255"], "eps was"), (["--seed", "1"], "seed was 0, now 1"), (["--attack", "pa-fast"], "step_rule")],
)
def test_other_settings_are_refused(paattack, command, out, flags, named):
    paattack(*command)
    before = stamps(out)
    status, _, errors = paattack(*command, *flags)
    assert status == 2
    assert named in errors
    assert stamps(out) == before


def test_inputs_are_safe(paattack, command, photos):
    for _ in range(2):
        assert paattack(*command, "--out", photos / "out")[0] == 0
    assert list(manifest(photos / "out")) == NAMES
    assert "could overwrite" in paattack(*command, "--out", photos)[2]
    assert "could overwrite" in paattack("attack", photos / "out/clean", *command[2:], "--out", photos / "out")[2]
    tiny.write_images(photos.parent / "mine/clean", ["a.jpg.png"])
    assert "choose another folder" in paattack(*command, "--out", photos.parent / "mine")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--eps", "4"], "Did you mean 4/255"),
        (["--eps", "0.5/255"], "under one 8-bit level"),
        (["--eps", "4/0"], "like 4/255"),
        (["--steps", "1,x"], "whole number"),
        (["--attack", "pgd"], "invalid choice"),
        (["--model", "llava"], "hf:ID_OR_FOLDER"),
        (["--prototypes", "absent"], "No prototype file"),
    ],
)
def test_mistakes_get_one_line_before_any_model_loads(paattack, command, out, flags, message):
    status, _, errors = paattack(*command, "--model", "timm:absent", *flags)
    assert status == 2
    assert message in errors
    assert errors.count("\n") == 1
    assert not out.exists()


def test_empty_folder_is_refused_before_the_model_loads(paattack, tmp_path):
    for name in ("attack", "prototypes"):
        assert "No images in" in paattack(name, tmp_path, "--model", "timm:absent", "--out", tmp_path / "out")[2]


def test_prototypes_of_other_weights_are_refused(paattack, command, tmp_path):
    status, _, errors = paattack(*command, "--model", tiny.save_llava(tmp_path / "other", seed=1))
    assert status == 2
    assert "weights (fingerprint" in errors


def test_a_failed_write_is_finished_later(paattack, command, out):
    paattack(*command, "--out", out.with_name("warm"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # as a full disk: settings fit, a PNG does not
    try:
        status = paattack(*command)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert (out / "settings.json").exists()
    assert not [*out.rglob("*.partial"), *out.rglob("adversarial/*.png")]
    assert paattack(*command)[0] == 0
    assert list(manifest(out)) == NAMES


def test_killed_run_resumes_on_two_processes(paattack, command, photos, out):
    tiny.write_images(photos, [f"more/{index}.png" for index in range(16)], seed=4)
    command = [*map(str, command), "--steps", "10,20", "--batch-size", "1", "--precision", "fp32"]
    with subprocess.Popen([sys.executable, "-m", "paattack_plugin", *command]) as process:
        while process.poll() is None and len(list(out.glob("adversarial/*.png"))) < 2:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    done = {path: stamp for path, stamp in stamps(out).items() if path.suffix == ".png"}
    assert 0 < len(done) < 40
    subprocess.run([*TORCHRUN, "-m", "paattack_plugin", *command], check=True, timeout=300)
    assert stamps(out).items() >= done.items()
    paattack(*command, "--out", out.with_name("alone"))
    assert list(manifest(out)) == list(manifest(out.with_name("alone")))
    for row in manifest(out).values():
        shared, alone = (tiny.levels(root / row["adversarial"]) for root in (out, out.with_name("alone")))
        assert (shared == alone).mean() > 0.95


def test_prototypes_on_two_processes(guidance, llava_name, prototype_file, tmp_path):
    command = ["prototypes", guidance, "--model", llava_name, "--k", "3", "--out", tmp_path / "p", "--figures"]
    subprocess.run([*TORCHRUN, "-m", "paattack_plugin", *command], check=True, timeout=300)
    shared, alone = Prototypes.load(tmp_path / "p"), Prototypes.load(prototype_file)
    assert [image.name for image in shared.guidance] == [image.name for image in alone.guidance]
    torch.testing.assert_close(shared.tokens, alone.tokens, atol=1e-2, rtol=0)
    assert tiny.levels(tmp_path / "p.clusters.png").std() > 0


def test_prototypes_skip_damage_and_overwrite_no_photo(paattack, photos, llava_name, tmp_path):
    (photos / "bad.png").write_bytes(b"")
    command = ["prototypes", photos, "--model", llava_name, "--k", "2", "--out"]
    assert "is not a prototype file" in paattack(*command, photos / "a.png")[2]
    assert paattack(*command, tmp_path / "p")[0] == 1
    assert [image.name for image in Prototypes.load(tmp_path / "p").guidance] == NAMES
