"""How many prompts a victim gets at a time."""

import pytest
import torch

from paattack_plugin.evaluation import Pope, Vqa
from tests.evaluation.scripted import Setting, transcript


def within(room, victim, sizes):
    def answer(images, prompts):
        sizes.append(len(prompts))
        if len(prompts) > room and len(sizes) > 2:  # after the two that try the victim
            raise torch.OutOfMemoryError("out of memory")
        return victim(images, prompts)

    return answer


def test_a_batch_that_does_not_fit_is_halved_for_good_and_no_answer_is_lost_or_repeated(tmp_path):
    setting, sizes = Setting(tmp_path), []
    roomy, cramped = setting.victim(), setting.victim()
    setting.run(roomy, (Vqa, Pope), attacks=[], out=tmp_path / "roomy")
    setting.run(within(5, cramped, sizes), (Vqa, Pope), attacks=[])
    assert [size for size in sizes if size > 4] == [8]
    assert sorted(cramped.seen) == sorted(roomy.seen)
    assert transcript(setting.out) == transcript(tmp_path / "roomy")


def test_a_given_size_holds_and_one_prompt_that_does_not_fit_is_an_error(tmp_path):
    setting, sizes = Setting(tmp_path), []
    with pytest.raises(torch.OutOfMemoryError):
        setting.run(within(0, setting.victim(), sizes), (Vqa, Pope), attacks=[], answer_batch_size=3)
    assert sizes[2:] == [3, 1]
