import io
import pickle
import subprocess
import sys

import pytest
import torch
from PIL import Image

from paattack_plugin.defences import Defence, drawn, uses_randomness
from paattack_plugin.defences.probing import probe_image
from paattack_plugin.images import nearest_levels, to_pillow, to_tensor

NAMES = ["jpeg:75", "blur:1.0", "bits:4", "noise:0.03", "resize:0.6"]
PHOTO = probe_image(53)[..., :37, :]
IMAGE = to_pillow(nearest_levels(PHOTO)[0])


@pytest.mark.parametrize("quality", [1, 75, 100])
def test_jpeg_is_pillows(quality):
    file = io.BytesIO()
    IMAGE.save(file, "JPEG", quality=quality)
    defence = Defence.of(f"jpeg:{quality}")
    assert defence.on_image(IMAGE, 0).tobytes() == Image.open(file).tobytes()
    assert torch.equal(defence(PHOTO.clone().requires_grad_())[0], to_tensor(Image.open(file)))


@pytest.mark.parametrize("spec", [*NAMES, NAMES], ids=str)
def test_the_attack_meets_what_the_victim_gets(spec):
    defence = pickle.loads(pickle.dumps(Defence.of(spec)))
    between_levels = (PHOTO + 0.4 / 255).clamp(0, 1).requires_grad_()
    with drawn(3), torch.autocast("cpu", torch.bfloat16):
        defended = defence(between_levels)
    assert torch.equal(defended[0], to_tensor(defence.on_image(IMAGE, 3)))
    assert not torch.equal(defended, PHOTO)
    assert uses_randomness(lambda: defence(PHOTO)) == defence.is_random
    assert (defence.on_image(IMAGE, 3) != defence.on_image(IMAGE, 4)) == defence.is_random


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [(1, 1), (2, 35), (37, 53)])
def test_any_size_has_a_gradient(name, size):
    photos = (PHOTO[..., : size[0], : size[1]] * 0.5 + 0.25).repeat(2, 1, 1, 1).double().requires_grad_()
    defended = Defence.of(name)(photos)
    assert (defended.shape, defended.dtype) == (photos.shape, photos.dtype)
    (gradient,) = torch.autograd.grad(defended.sum(), photos)
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("name", ["noise:0.03", "resize:0.6"])
def test_each_photo_has_its_own_draw_and_a_seed_repeats_them(name):
    defence, photos = Defence.of(name), PHOTO.repeat(3, 1, 1, 1)
    with drawn(1):
        clean = defence(photos)
    with drawn(1):
        attacked = defence((photos + 1 / 255).clamp(0, 1))
    assert (clean - attacked).abs().max() < 2.5 / 255
    assert (clean[0] - clean[1]).abs().max() > 0.1


def test_values_mean_what_the_docs_say():
    grey, dot = torch.full((64, 3, 40, 40), 128 / 255), torch.zeros(1, 3, 21, 21)
    dot[..., 10] = 1
    row = Defence.of("blur:2")(dot)[0, 0, 10]
    assert (row * (torch.arange(21) - 10) ** 2).sum().sqrt() == pytest.approx(2, abs=0.05)
    assert nearest_levels(Defence.of("bits:2")(PHOTO)).unique().tolist() == [0, 85, 170, 255]
    with drawn(0):
        assert Defence.of("noise:0.03")(grey).std() == pytest.approx(0.03, rel=0.02)
        scales = (Defence.of("resize:0.6")(grey) > 0).float().mean((1, 2, 3)).sqrt()
    assert 0.6 <= scales.min() < 0.65 and scales.max() > 0.95


def test_a_sequence_applies_in_order():
    both = Defence.of(["jpeg:75", None, [Defence.of("blur:1")]])
    assert both.settings() == {"name": "jpeg:75 + blur:1.0", "gradient": "smooth", "random": False}
    assert torch.equal(both(PHOTO), Defence.of("blur:1")(Defence.of("jpeg:75")(PHOTO)))
    assert Defence.of(None) is None and Defence.of([]) is None and Defence.of(both) is both


@pytest.mark.parametrize(
    "name", ["jpg:75", "", "jpeg", "jpeg:0", "jpeg:7.5", "blur:nan", "blur:0", "bits:8", "noise:8", "resize:1"]
)
def test_a_bad_name_is_refused_with_an_example(name):
    with pytest.raises(ValueError, match=r"as in \w+:\d"):
        Defence.of(name)


def test_names_are_checked_without_torch():
    code = "import sys, paattack_plugin.defence_names; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
