import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

from paattack_plugin import Prototypes, load_model
from paattack_plugin.cli import main, options
from paattack_plugin.execution.precision import resolved_precision
from paattack_plugin.runs.dataset import AdversarialDataset
from paattack_plugin.runs.lock import locked
from tests import tiny, tiny_vlms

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


@pytest.fixture(scope="module")
def timm_flags(tmp_path_factory, guidance):
    """--model and --prototypes for new processes, which are then spared the import of transformers."""
    folder = tmp_path_factory.mktemp("vit")
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    timm.models.save_for_hf(tiny.vit(**shape), folder, model_args=shape)
    model = ["--model", f"timm:local-dir:{folder}"]
    assert main(["prototypes", str(guidance), *model, "--k", "3", "--out", str(folder / "p")]) == 0
    return [*model, "--prototypes", folder / "p"]


def with_model(command, model):
    return [*command[:3], model, *command[4:]]


def manifest(out):
    return {row["source"]: row for row in map(json.loads, (out / "manifest.jsonl").read_text().splitlines())}


def stamps(out):
    return {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("eps", "levels"), [("4/255", 4), ("0.0078", 2), ("2.5/255", 2)])
def test_the_budget_holds_in_the_files(paattack, command, out, eps, levels):
    status, output, _ = paattack(*command, "--eps", eps)
    assert status == 0
    assert f"at {levels}/255" in output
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


@pytest.mark.parametrize(
    ("text", "levels"),
    [
        ("0.031", 8),
        ("0.0078", 2),
        ("7.8e-3", 2),
        ("0.0627", 16),
        ("0.004", 1),
        ("0.03", 7),
        ("0.0310", 7),
        ("0.010", 2),
    ],
)
def test_a_rounded_decimal_means_its_level(text, levels):
    assert options.budget(text) == levels / 255


@pytest.mark.parametrize(("steps", "stages"), [("6", [2, 4]), ("6,", [6]), ("1,2,3", [1, 2, 3])])
def test_one_number_of_steps_is_a_total(paattack, command, out, steps, stages):
    paattack(*command, "--steps", steps)
    assert AdversarialDataset(out).settings()["steps"] == stages


def test_the_cosine_is_that_of_the_files_through_stock_preprocessing(paattack, photos, out, llava_name):
    """One photo has the encoder's size, and the processor still resamples it."""
    tiny.write_images(photos, ["square.png"], (32, 32))
    command = ["attack", photos, "--model", llava_name, "--precision", "fp32", "--out"]
    assert paattack(*command, out, "--attack", "veattack-fast")[0] == 0
    assert paattack(*command, out.with_name("noise"), "--attack", "noise")[0] == 0
    tower, processor = load_model(llava_name).model.vision_tower, hf.AutoImageProcessor.from_pretrained(llava_name[3:])
    for name, row in manifest(out).items():
        inputs = processor([Image.open(out / row[kind]) for kind in ("clean", "adversarial")], return_tensors="pt")
        tokens = tower(**inputs, output_hidden_states=True).hidden_states[-2][:, 1:].detach()
        assert row["cosine"] == pytest.approx(float(torch.cosine_similarity(*tokens, dim=-1).mean()), abs=1e-4)
        assert 1 - row["cosine"] > 10 * (1 - manifest(out.with_name("noise"))[name]["cosine"])


@pytest.mark.parametrize(
    ("flags", "shape"),
    [(["--no-keep-size"], (32, 32)), (["--max-side", "24"], (20, 24)), (["--max-side", "99"], (40, 48))],
)
def test_the_size_of_the_files(paattack, command, out, flags, shape):
    assert paattack(*command, *flags)[0] == 0
    assert {tiny.levels(path).shape for path in out.rglob("*.png")} == {(*shape, 3)}


def test_a_photo_past_the_limit_is_refused_from_its_header(paattack, command, photos, out):
    Image.new("1", (6000, 5000)).save(photos / "large.png")
    status, _, errors = paattack(*with_model(command, "timm:absent"))
    assert status == 2
    assert "large.png (6000 x 5000)" in errors
    assert "--max-side" in errors
    assert paattack(*command, "--max-side", "60")[0] == 0


def test_the_manifest_names_the_precision_that_auto_chose(paattack, command, out, tmp_path):
    def digests(folder):
        return [row["adversarial_sha256"] for row in manifest(folder).values()]

    paattack(*command, "--device", "cpu")
    (chosen,) = {row["precision"] for row in manifest(out).values()}
    for precision in ("fp32", "bf16"):
        paattack(*command, "--device", "cpu", "--precision", precision, "--out", tmp_path / precision)
        assert {row["precision"] for row in manifest(tmp_path / precision).values()} == {precision}
        assert (digests(tmp_path / precision) == digests(out)) == (precision == chosen)


def test_figures_are_added_to_a_finished_run_and_go_with_a_redone_image(paattack, command, tmp_path, out):
    photos = command[1] = tiny.write_images(tmp_path / "tall", ["tall.bmp"], (70, 35))
    assert paattack(*command)[0] == 0
    assert np.array_equal(tiny.levels(out / "clean/tall.bmp.png"), tiny.levels(photos / "tall.bmp"))
    assert paattack(*command, "--figures")[0] == 0
    assert {path.name for path in (out / "figures").iterdir()} == {
        f"tall.bmp.{view}.{suffix}" for view in ("images", "weights", "objective") for suffix in ("png", "pdf")
    }
    assert (out / "figures/tall.bmp.weights.pdf").read_bytes().startswith(b"%PDF")
    tiny.write_images(photos, ["tall.bmp"], seed=1)
    paattack(*command)
    assert not list((out / "figures").iterdir())


@pytest.mark.parametrize("family", ["smolvlm", "llava_next"])
def test_a_tiled_photo_gets_its_thumbnails_weights(paattack, photos, tmp_path, out, family):
    model, prototypes = ["--model", tiny_vlms.save(family, tmp_path / family)], tmp_path / "p"
    assert paattack("prototypes", photos, *model, "--k", "2", "--out", prototypes)[0] == 0
    assert paattack("attack", photos, *model, "--prototypes", prototypes, "--steps", "3", "--out", out)[0] == 0
    weights = torch.tensor(AdversarialDataset(out).record(NAMES[0])["trace"]["weights"])
    assert weights.flatten(1).shape == (2, Prototypes.load(prototypes).tokens.shape[1])


def test_a_defence_changes_the_attack_but_is_not_in_the_files(paattack, command, photos, out):
    assert paattack(*command, "--defence", "bits:2", "--defence", "noise:0.03", "--draws", "3")[0] == 0
    settings = AdversarialDataset(out).settings()
    assert (settings["defence"]["name"], settings["draws"]) == ("bits:2 + noise:0.03", 3)
    attacked = tiny.levels(out / "adversarial/a.png.png")
    assert np.abs(attacked - tiny.levels(photos / "a.png")).max() == 4
    status, _, errors = paattack(*command, "--defence", "bits:3", "--defence", "noise:0.03", "--draws", "3")
    assert status == 2
    assert "bits:2" in errors
    paattack(*command, "--out", out.with_name("plain"))
    assert (attacked != tiny.levels(out.with_name("plain") / "adversarial/a.png.png")).mean() > 0.1


def test_a_deleted_source_leaves_the_manifest(paattack, command, photos, out):
    paattack(*command)
    (photos / NAMES[0]).unlink()
    assert paattack(*command)[0] == 0
    assert list(manifest(out)) == NAMES[1:]


def test_a_second_source_folder_is_refused_but_a_moved_one_resumes(paattack, command, photos, out):
    paattack(*command)
    before = stamps(out / "adversarial")
    near_copy = tiny.write_images(shutil.copytree(photos, photos.with_name("near copy")), NAMES[:1], seed=7)
    others = [
        tiny.write_images(photos.with_name("same names"), NAMES, seed=7),
        tiny.write_images(photos.with_name("other names"), ["b.png"]),
    ]
    for other in (near_copy, *others):
        assert "its own --out" in paattack("attack", other, *command[2:])[2]
    moved = photos.rename(photos.with_name("moved"))
    assert "its own --out" in paattack("attack", others[0], *command[2:])[2]
    assert paattack("attack", moved, *command[2:])[0] == 0
    assert stamps(out / "adversarial") == before
    assert list(manifest(out)) == NAMES


def test_a_second_command_is_refused_while_the_first_holds_the_folder(paattack, command, out):
    with locked(out), ThreadPoolExecutor() as elsewhere:
        (in_progress := out / ".paattack-1.partial").touch()
        status, _, errors = elsewhere.submit(paattack, *with_model(command, "timm:absent")).result()
    assert status == 2
    assert "Another paattack command" in errors
    assert in_progress.exists()
    assert paattack(*command)[0] == 0


def test_control_characters_in_names_print_escaped(paattack, command, photos):
    (photos / "é\x1b[2J\n.jpg").write_bytes(b"")
    assert "é\\x1b[2J\\n.jpg" in paattack(*command)[2]
    assert "a\\x1b\\nb" in paattack(*command, "--prototypes", "a\x1b\nb")[2]


@pytest.mark.parametrize("flags", [["--help"], ["attack", ".", "--model", "hf:x", "--out", "o", "--attack", "pa"]])
def test_help_and_flag_errors_import_no_torch(flags):
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "paattack_plugin", *flags], capture_output=True)
    assert b"paattack_plugin.cli.options" in ran.stderr
    assert b"torch" not in ran.stderr
    assert b"numpy" not in ran.stderr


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
    [
        (["--eps", "2/255"], "eps was 4/255, now 2/255"),
        (["--seed", "1"], "seed was 0, now 1"),
        (["--attack", "pa-fast"], "step_rule"),
        (["--no-keep-size"], "Continue it with --keep-size"),
        (["--max-side", "30"], "max_side was None, now 30"),
        (["--processor", 'size={"shortest_edge": 40}'], "size.shortest_edge was 36, now 40"),
    ],
)
def test_other_settings_are_refused(paattack, command, out, flags, named):
    paattack(*command)
    before = stamps(out)
    status, _, errors = paattack(*command, *flags)
    assert status == 2
    assert named in errors
    assert stamps(out) == before


def test_auto_is_refused_where_it_would_choose_another_precision(paattack, command):
    chosen = resolved_precision("auto", torch.device("cpu"))
    other = "bf16" if chosen == "fp32" else "fp32"
    paattack(*command, "--device", "cpu", "--precision", other)
    assert f"precision was {other}, now {chosen}" in paattack(*command, "--device", "cpu")[2]
    for precision in ("auto", chosen):
        assert paattack(*command, "--device", "cpu", "--precision", precision, "--out", command[-1] / "b")[0] == 0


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
        (["--words", "dog"], "--words would have no effect on pa"),
        (["--attack", "veattack", "--temperature", "1"], "--temperature, --prototypes would have no effect"),
        (["--attack", "noise", "--no-random-start"], "--steps, --no-random-start"),
        (["--attack", "apgd"], "paattack evaluate"),
        (["--attack", "auto"], "needs a task's questions"),
        (["--attack", "vt-fast"], "needs a victim's captions"),
        (["--attack", "standard"], "is several attacks"),
        (["--attack", "m-attack"], "--target"),
        (["--model", "timm:other"], "--model: it is given twice"),
        (["--defence", "jpeg:75", "--defence", "jpg:75"], "There is no defence 'jpg:75'"),
        (["--defence", "noise:8"], "as in noise:0.03"),
        (["--processor", "do_pad"], "KEY=VALUE"),
        (["--processor", "do_pad=no"], "Write false"),
    ],
)
def test_mistakes_get_one_line_before_any_model_loads(paattack, command, out, flags, message):
    status, _, errors = paattack(*with_model(command, "timm:absent"), *flags)
    assert status == 2
    assert message in errors
    assert errors.count("\n") == 1
    assert not out.exists()


def test_empty_folder_is_refused_before_the_model_loads(paattack, tmp_path):
    for name in ("attack", "prototypes"):
        assert "No images in" in paattack(name, tmp_path, "--model", "timm:absent", "--out", tmp_path / "out")[2]


def test_prototypes_of_other_weights_are_refused(paattack, command, tmp_path):
    status, _, errors = paattack(*with_model(command, tiny.save_llava(tmp_path / "other", seed=1)))
    assert status == 2
    assert "weights (fingerprint" in errors


def test_a_failed_write_is_finished_later(paattack, command, out):
    paattack(*command, "--out", out.with_name("warm"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (out.with_name("warm") / "settings.json").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # as a full disk: settings fit, a PNG does not
    try:
        status, _, errors = paattack(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert str(out) in errors
    assert (out / "settings.json").exists()
    assert not [*out.rglob("*.partial"), *out.rglob("adversarial/*.png")]
    assert paattack(*command)[0] == 0
    assert list(manifest(out)) == NAMES


def test_killed_run_resumes_on_two_processes(paattack, timm_flags, photos, out):
    tiny.write_images(photos, [f"more/{index}.png" for index in range(16)], seed=4)
    command = [
        "attack",
        photos,
        *timm_flags,
        "--out",
        out,
        "--steps",
        "10,20",
        "--batch-size",
        "1",
        "--precision",
        "fp32",
    ]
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


def test_prototypes_on_two_processes(guidance, timm_flags, tmp_path):
    command = ["prototypes", guidance, *timm_flags[:2], "--k", "3", "--out", tmp_path / "p", "--figures"]
    subprocess.run([*TORCHRUN, "-m", "paattack_plugin", *command], check=True, timeout=300)
    shared, alone = Prototypes.load(tmp_path / "p"), Prototypes.load(timm_flags[-1])
    assert [image.name for image in shared.guidance] == [image.name for image in alone.guidance]
    torch.testing.assert_close(shared.tokens, alone.tokens, atol=1e-2, rtol=0)
    assert tiny.levels(tmp_path / "p.clusters.png").std() > 0
