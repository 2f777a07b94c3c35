import re

import numpy as np
import pytest

from tests import tiny


@pytest.mark.pretrained
def test_the_cat_is_named_until_it_is_attacked(paattack, tmp_path):
    status, output, _ = paattack("demo", "--out", tmp_path)
    assert status == 0
    captions = re.findall(r"L-inf (\d)/255: +(.*)", output)
    named = [(linf, bool(re.search(r"\b(cat|kitten)s?\b", caption.lower()))) for linf, caption in captions]
    assert named == [("0", True), ("4", True), ("4", False)]
    assert np.abs(tiny.levels(tmp_path / "adversarial.png") - tiny.levels(tmp_path / "clean.png")).max() == 4
    assert (tmp_path / "figure.png").exists()


def test_own_photo_is_checked_first_and_never_overwritten(paattack, tmp_path):
    tiny.write_images(tmp_path, ["clean.png"])
    assert "would overwrite" in paattack("demo", "--image", tmp_path / "clean.png", "--out", tmp_path)[2]
    assert "no such file" in paattack("demo", "--image", tmp_path / "absent.png", "--out", tmp_path)[2]
