import resource

import pytest

from paattack_plugin import Encoder, VEAttack
from paattack_plugin.goals import Goal
from paattack_plugin.runs import attack_run
from paattack_plugin.runs.attack_run import attack_files
from paattack_plugin.runs.clean_cache import CleanCache
from paattack_plugin.runs.dataset import AdversarialDataset
from tests import tiny


class Recording(VEAttack):
    def __init__(self, *args, **options):
        super().__init__(*args, steps=1, seed=0, precision="fp32", **options)
        self.batches = []

    def run(self, images, labels=None):
        self.batches.append((len(images), labels))
        return super().run(images, labels)


class Labelled(Recording):
    goal = Goal.CAPTION


@pytest.fixture
def sources(tmp_path):
    """Two sizes, whose names alternate."""
    tiny.write_images(tmp_path, ["0.png", "2.png"], (40, 48))
    tiny.write_images(tmp_path, ["1.png", "3.png"], (48, 40))
    return {f"photo {index}": tmp_path / f"{index}.png" for index in range(4)}


def test_photos_of_one_size_are_batched(vit, sources, tmp_path):
    attack = Recording(vit)
    attack_files(attack, sources, tmp_path / "out")
    assert attack.batches == [(2, None), (2, None)]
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


def test_labels_follow_their_images_and_a_changed_one_is_redone(vit, sources, tmp_path):
    attack, labels = Labelled(vit), dict(zip(sources, "abcd", strict=True))
    with pytest.raises(ValueError, match="photo 0 has none"):
        attack_files(attack, sources, tmp_path / "out")
    attack_files(attack, sources, tmp_path / "out", labels=labels)
    attack_files(attack, sources, tmp_path / "out", labels={**labels, "photo 2": "e"})
    assert [labels for _, labels in attack.batches] == [["b", "d"], ["a", "c"], ["e"]]


def test_clean_files_and_tokens_are_made_once_for_each_protocol(vit, sources, tmp_path, monkeypatch):
    calls = []
    for owner, name in ((attack_run, "open_image"), (Encoder, "file_tokens")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, name=name, real=real: calls.append(name) or real(*args))

    def rows(folder, levels, **options):
        calls.clear()
        attack_files(Recording(vit, eps=levels / 255), sources, tmp_path / folder, **options)
        return [{**row, "seconds": 0} for row in AdversarialDataset(tmp_path / folder).rows().values()]

    cache = CleanCache()
    rows("first", 1, cache=cache)
    cached = rows("second", 2, cache=cache)
    assert calls == ["file_tokens"] * 4
    assert cached == rows("alone", 2)
    assert rows("framed", 2, keep_size=False, cache=cache) == rows("framed alone", 2, keep_size=False)
