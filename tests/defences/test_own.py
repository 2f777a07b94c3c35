import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ImageFilter, ImageOps
from torch import nn

from paattack_plugin.defences import Defence, drawn, uses_randomness
from paattack_plugin.defences.probing import probe_image
from paattack_plugin.images import nearest_levels, to_pillow, to_tensor

PHOTO = probe_image(32)
IMAGE = to_pillow(nearest_levels(PHOTO)[0])
SOURCES = {"torch": lambda: float(torch.rand(())), "python": random.random, "numpy": np.random.rand}


def gradient_of(defence):
    photo = PHOTO.clone().requires_grad_()
    return torch.autograd.grad(defence(photo).sum(), photo)[0]


def rounded(photos):
    return (photos * 7).round() / 7


def rounded_between_extremes(photos):
    low, span = photos.amin(), photos.amax() - photos.amin()
    return rounded((photos - low) / span) * span + low


@pytest.mark.parametrize(
    "function",
    [
        rounded,
        rounded_between_extremes,
        lambda x: x.detach() / 2,
        lambda x: torch.from_numpy(np.sqrt(x.numpy())),
        lambda x: (x * 255).byte().float() / 300,
        lambda x: x if random.random() < 0.5 else rounded(x),
    ],
)
def test_a_function_without_a_gradient_gets_the_identitys(function):
    defence = Defence.of(function)
    assert defence.gradient == Defence.of(["blur:1", defence]).settings()["gradient"] == "identity"
    assert (gradient_of(defence) == 1).all()


def test_the_gradient_is_smooths_or_else_its_own():
    with torch.inference_mode():
        own, smoothed = Defence(lambda x: x.mul_(0.5)), Defence(rounded, lambda x: 3 * x)
    assert (own.gradient, smoothed.gradient) == ("exact", "smooth")
    assert (gradient_of(own) == 0.5).all() and (gradient_of(smoothed) == 3).all()
    assert torch.equal(smoothed(PHOTO.clone().requires_grad_()), Defence(rounded)(PHOTO))
    assert torch.equal(own(PHOTO)[0], to_tensor(own.on_image(IMAGE, 0)))
    assert Defence(lambda x: F.max_pool2d(x, 3, 1, 1)).gradient == "exact"


def test_a_branch_that_no_probe_takes_still_passes_a_gradient():
    assert (gradient_of(Defence(lambda x: x / 2 if x.shape[-1] > 100 else x.detach())) == 1).all()


def test_an_infinite_slope_gives_a_finite_gradient():
    assert gradient_of(Defence(torch.sqrt)).isfinite().all()


@pytest.mark.parametrize("function", [ImageOps.mirror, lambda image: ImageOps.crop(image, 11).resize(image.size)])
def test_the_identitys_gradient_is_refused_through_a_function_that_moves_pixels(function):
    with pytest.raises(ValueError, match=r"moves or smears pixels.*smooth="):
        gradient_of(Defence.from_pillow(function))


@pytest.mark.parametrize("kind", [ImageFilter.BLUR, ImageFilter.GaussianBlur(2), ImageFilter.MedianFilter(5)])
def test_a_pillow_filter_gets_the_identitys_gradient(kind):
    assert (gradient_of(Defence.from_pillow(lambda image: image.filter(kind))) == 1).all()


def test_a_function_of_a_pillow_image():
    defence = Defence.from_pillow(partial(ImageOps.posterize, bits=3))
    assert (defence.name, defence.gradient, defence.is_random) == ("posterize", "identity", False)
    assert defence.on_image(IMAGE, 0) == ImageOps.posterize(IMAGE, 3)
    assert Defence.from_pillow(ImageOps.grayscale).on_image(IMAGE, 0) == IMAGE.convert("L").convert("RGB")


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_each_photo_has_its_own_draw_which_smooth_shares(source):
    defence = Defence(lambda x: x.detach() * source(), lambda x: x * source())
    white = torch.ones(3, 3, 4, 4, requires_grad=True)
    with drawn(5):
        defended = defence(white)
    with drawn(5):
        assert torch.equal(defence(white), defended)
    assert defence.is_random and len(defended.unique()) == 3
    assert torch.allclose(torch.autograd.grad(defended.sum(), white)[0], defended, atol=0.51 / 255)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_draw_leaves_the_generators_as_they_were(source):
    with drawn(2**80):
        expected = [source(), source()]
    with drawn(2**80):
        first = source()
        with pytest.raises(KeyError), drawn(1):
            assert source() != first
            raise KeyError
        assert uses_randomness(source) and not uses_randomness(lambda: Defence(rounded)(PHOTO))
        assert [first, source()] == expected


def test_the_fingerprint_follows_what_the_function_does():
    strength, module = [0.5], nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sigmoid())
    defence = Defence.of([lambda x: x * strength[0], module])
    seen = [defence.settings()]
    assert defence.settings() == seen[0]
    strength[0] = 0.501
    seen.append(defence.settings())
    module[0].bias.data[0] += 0.001
    seen.append(defence.settings())
    seen += [Defence(rounded, smooth).settings() for smooth in (None, torch.sin, torch.tanh)]
    assert len({settings["fingerprint"] for settings in seen}) == len(seen)


def test_the_fingerprint_is_the_same_in_every_process():
    defence = Defence(lambda x: x * random.random() * np.random.rand() * torch.rand(()))
    assert defence.settings()["fingerprint"] == "c888339a8816345f"


def test_a_module_is_left_as_it_was():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Sigmoid())
    gradient_of(Defence(module))
    assert module.training and module[0].num_batches_tracked == 0 and module[0].weight.grad is None


def test_a_function_for_one_size_serves_that_size():
    defence = Defence(lambda x: F.interpolate(F.avg_pool2d(x, 2), 32))
    assert defence(PHOTO).shape == PHOTO.shape
    with pytest.raises(ValueError, match="changes a photo's size"):
        defence(probe_image(40))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.avg_pool2d(x, 2), "resizing or padding back"),
        (lambda x: x + 0.01 * torch.randn_like(x), r"clamp\(0, 1\)"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x.numpy(), "tensor of floats"),
        (lambda image: image.filter(ImageFilter.BLUR), "from_pillow"),
        (lambda x: x * np.random.default_rng().random(), "same seed"),
        (75, "a name such as"),
    ],
)
def test_a_bad_function_is_refused_with_the_way_out(function, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Defence.of(function)
