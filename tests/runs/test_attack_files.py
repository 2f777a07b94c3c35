import resource

import pytest

from paattack_plugin import VEAttack, WhiteBoxAPGD
from paattack_plugin.runs.attack_run import attack_files
from paattack_plugin.runs.dataset import AdversarialDataset
from tests import tiny


class Recording(VEAttack):
    def __init__(self, *args, **options):
        super().__init__(*args, steps=1, seed=0, precision="fp32", **options)
        self.batches = []

    def attack_batch(self, session, stacks, *rest):
        self.batches.append([len(stack) for stack in stacks])
        return super().attack_batch(session, stacks, *rest)


@pytest.fixture
def sources(tmp_path):
    """Two sizes, whose names alternate."""
    tiny.write_images(tmp_path, ["0.png", "2.png"], (40, 48))
    tiny.write_images(tmp_path, ["1.png", "3.png"], (48, 40))
    return {f"photo {index}": tmp_path / f"{index}.png" for index in range(4)}


def test_photos_of_two_sizes_share_a_batch(vit, sources, tmp_path):
    attack = Recording(vit)
    attack_files(attack, sources, tmp_path / "out")
    assert attack.batches == [[2, 2]]
    assert list(AdversarialDataset(tmp_path / "out").rows()) == list(sources)


def test_no_name_leads_out_of_the_folder(vit, sources, tmp_path):
    for name in ("../../a", str(tmp_path / "a")):
        with pytest.raises(ValueError, match="outside"):
            attack_files(Recording(vit), {name: sources["photo 0"]}, tmp_path / "out")


def test_a_full_disk_names_the_path_of_a_saved_data_set(vit, x, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"saved\.pt"):
            Recording(vit).save([x], tmp_path / "saved.pt", verbose=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_callers_attack_still_takes_tensors_as_they_are(vit, sources, tmp_path, x):
    attack = Recording(vit)
    before = attack(x)
    attack_files(attack, sources, tmp_path / "out")
    assert attack(x).equal(before)


def test_an_attack_that_needs_labels_is_sent_to_evaluate(vit, sources, tmp_path):
    with pytest.raises(ValueError, match="needs a task's answers; run it with evaluate"):
        attack_files(WhiteBoxAPGD(vit), sources, tmp_path / "out")


def test_another_activation_or_dtype_does_not_continue_a_folder(sources, tmp_path):
    attack_files(Recording(tiny.vit()), sources, tmp_path / "out")
    with pytest.raises(ValueError, match="activation was"):
        attack_files(Recording(tiny.vit(act_layer="quick_gelu")), sources, tmp_path / "out")
    with pytest.raises(ValueError, match="exact_weights was"):
        attack_files(Recording(tiny.vit().bfloat16()), sources, tmp_path / "out")
