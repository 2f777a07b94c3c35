import pytest
import safetensors.torch
import torch

from paattack_plugin import Prototypes
from tests import tiny

NAMES = ["a.png", "b.png", "c.png"]


@pytest.fixture
def photos(tmp_path):
    return tiny.write_images(tmp_path / "photos", NAMES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "p.safetensors"


@pytest.fixture
def command(photos, llava_name, out):
    return ["prototypes", photos, "--model", llava_name, "--k", "2", "--out", out]


def test_a_damaged_image_is_skipped(paattack, command, photos, out):
    (photos / "bad.png").write_bytes(b"")
    assert [paattack(*command)[0] for _ in range(2)] == [1, 1]
    assert [image.name for image in Prototypes.load(out).guidance] == NAMES


def test_other_prototypes_are_replaced_only_with_overwrite(paattack, command, photos, out, tmp_path):
    paattack(*command, "--precision", "fp32")
    content = out.read_bytes()
    for flags, difference in [
        (["--k", "3"], "k was 2, now 3"),
        (["--precision", "bf16"], "precision was fp32"),
        (["--processor", "resample=2"], "processor was"),
        (["--feature-layer", "1"], "feature layer"),
    ]:
        status, _, errors = paattack(*command, *flags)
        assert (status, difference in errors, "--overwrite" in errors) == (2, True, True)
    other = [tiny.save_llava(tmp_path / "other", seed=1) if str(part).startswith("hf:") else part for part in command]
    status, _, errors = paattack(*other)
    assert (status, "weights" in errors, "--overwrite" in errors) == (2, True, True)
    tiny.write_images(photos, NAMES[:1], seed=5)
    assert "guidance images differ" in paattack(*command)[2]
    assert out.read_bytes() == content
    assert paattack(*command, "--k", "3", "--overwrite")[0] == 0
    assert len(Prototypes.load(out).tokens) == 3


def test_a_truncated_file_is_replaced(paattack, command, out):
    paattack(*command)
    for length in (0, 5, 100, -1):
        out.write_bytes(out.read_bytes()[:length])
        assert paattack(*command)[0] == 0
        assert len(Prototypes.load(out).tokens) == 2


def test_no_other_kind_of_file_is_replaced(paattack, command, photos, tmp_path):
    weights = safetensors.torch.save({"weight": torch.ones(99)}, {"format": "pt"})
    others = {"whole.safetensors": weights, "cut.safetensors": weights[:-9], "notes": b"mine"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    for path in (photos, photos / "a.png", *map(tmp_path.joinpath, others)):
        assert "is not a prototype file" in paattack(*command, "--overwrite", "--out", path)[2]
