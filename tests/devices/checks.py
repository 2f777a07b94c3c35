"""Run by test_devices.py in a process of its own, as importing the simulated device changes torch for good."""

import pytest
import torch

from paattack_plugin import Encoder, VEAttack
from paattack_plugin.attacks import make_attack
from paattack_plugin.options import ATTACKS
from paattack_plugin.preprocessing.processors import differentiable, image_processor_of
from paattack_plugin.runs.attack_batches import CleanTokens, Job, attack_images
from tests import tiny
from tests.tiny_vlms import VLMS

X = tiny.images(2, (45, 70))


def waits_and_uploads_of_a_step(device, run):
    """`run(steps)` is first called once, to fill the caches."""
    counts = []
    for steps in (1, 1, 2):
        with device.counting() as found:
            run(steps)
        counts.append(found)
    return counts[2] - counts[1]


@pytest.mark.parametrize("name", ["pa-fast", *(name for name, method in ATTACKS.items() if "attacks." in method.path)])
def test_no_attack_waits_or_uploads_in_a_step(device, name):
    model = (tiny.open_clip_model() if name in ("mix", "vt") else tiny.vit()).to(device.DEVICE)
    prototypes, labels = torch.rand(2, 16, 32), ["a", "b"] if name == "vt" else [0, 1]

    def run(steps):
        options = {"steps": (steps,), "alpha": 2 / 255, "target": X[0], "seed": 0}
        attacked = make_attack(name, model, prototypes, **options)(X, labels)
        assert attacked.device == device.DEVICE

    assert not waits_and_uploads_of_a_step(device, run)


@pytest.mark.parametrize("name", [name for name in VLMS if not name.endswith(("_t5", "_captioner"))])
def test_nor_on_any_family(device, name):
    model, processor = VLMS[name]()
    encoder = Encoder(model, processor=processor)
    expected = encoder.tokens(X).detach()
    model.to(device.DEVICE)
    assert not waits_and_uploads_of_a_step(device, lambda steps: VEAttack(encoder, steps=steps, seed=0)(X))
    assert torch.cosine_similarity(encoder.tokens(X).cpu(), expected, dim=-1).mean() > 0.999


@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_the_device_gives_the_pixels_that_the_victims_processor_does(device, name):
    processor, noise = image_processor_of(VLMS[name]()[1]), (torch.rand(1, 3, 45, 70) * 255).round() / 255
    expected = processor([tiny.pillow(noise[0])], return_tensors="pt")["pixel_values"]
    levels = (differentiable(processor, noise.to(device.DEVICE))["pixel_values"].cpu() - expected).abs() * 255
    assert (levels > 0.1).float().mean() < 0.05


def test_a_stream_of_sizes_runs_without_float64_and_in_little_memory(simulated):
    model = tiny.vit().to(simulated.DEVICE)
    jobs = [Job(f"{side}", tiny.pillow(tiny.images(1, (side, 50))[0]), f"{side}") for side in range(40, 48)]
    attack, batches = VEAttack.fast(model, steps=2, seed=0), []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    with simulated.room_for(1_500_000), simulated.like_mps():
        done = list(attack_images(attack, jobs, True, CleanTokens()))
    assert [each.row["linf_levels"] for each in done] == [4] * len(jobs)
    assert 1 < batches[-1] < len(jobs)
