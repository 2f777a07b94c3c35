"""One session attacks a stream of photos of any sizes, in full batches."""

import pytest
import torch
import torch.nn.functional as F

from paattack_plugin import CentroidAttack, Encoder, PAAttack, SignNoise, VEAttack, WhiteBoxAPGD
from paattack_plugin.attacks.cosine import ViewObjective, mean_along, unit
from paattack_plugin.encoders import Session
from paattack_plugin.images import to_pillow
from paattack_plugin.runs.attack_batches import CleanTokens, Job, attack_images
from tests import tiny
from tests.snapshots import snapshot
from tests.tiny_vlms import VLMS

SIZES = [(40, 48), (40, 48), (44, 60), (48, 40), (50, 70), (64, 33)]
JOBS = [Job(f"{i}", tiny.pillow(tiny.images(1, size, i)[0]), f"{i}", i % 5) for i, size in enumerate(SIZES)]
EXACT = {"steps": 2, "seed": 0, "precision": "fp32"}


class Grey(VEAttack):
    """As users write one: it takes `clean` for a tensor."""

    def objective(self, encoder, clean):
        return ViewObjective(encoder.view_layers, mean_along, unit(encoder.view_layers(clean * 0 + 0.5)))


def attacked(attack, jobs=JOBS, kept=None):
    return list(attack_images(attack, iter(jobs), True, kept or CleanTokens()))


def rows_of_each_pass(vit):
    rows = []
    vit.blocks[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    return rows


@pytest.mark.parametrize("name", ["pa", "centroid", "apgd", "grey", "noise", "llava_next", "qwen3_vl"])
def test_a_photos_result_does_not_depend_on_its_batch(name, vit, prototypes):
    if name in VLMS:
        model, processor = VLMS[name]()
        attack = VEAttack.fast(Encoder(model, processor=processor), **EXACT)
    elif name in ("pa", "centroid"):
        attack = (PAAttack if name == "pa" else CentroidAttack).fast(vit, prototypes, **EXACT)
    else:
        attack = {"apgd": WhiteBoxAPGD, "grey": Grey, "noise": SignNoise}[name](vit, **EXACT)
    together = attacked(attack)
    assert [each.job for each in together] == JOBS
    for each in together[1::2]:
        (alone,) = attacked(attack, [each.job])
        assert (each.levels == alone.levels).float().mean() > 0.98
        assert each.row == pytest.approx({**alone.row, "seconds": each.row["seconds"]}, abs=2e-3)
        assert each.trace["objective"] == pytest.approx(alone.trace["objective"], abs=2e-3)
        assert 0 < each.row["linf_levels"] <= 4


def test_sizes_share_passes_and_clean_tokens_are_found_once(vit):
    rows, kept, encoder = rows_of_each_pass(vit), CleanTokens(), Encoder(vit)
    first = attacked(VEAttack(encoder, batch_size=4, **EXACT), kept=kept)
    assert rows == [4] * 5 + [2] * 5  # the targets, two steps, and the tokens before and after
    rows.clear()
    attacked(SignNoise(encoder, **EXACT), kept=kept)
    assert rows == [6]
    tokens = Session(Encoder(vit).for_files(True)).file_tokens([JOBS[3].image, to_pillow(first[3].levels)])
    assert first[3].row["cosine"] == pytest.approx(F.cosine_similarity(*tokens, dim=-1).mean().item())


@pytest.mark.parametrize(("layer", "passes"), [(None, 3), (2, 5)])
def test_a_later_attack_on_the_same_encoder_takes_its_targets_from_the_first(vit, layer, passes):
    encoder, kept = Encoder(vit), CleanTokens()
    attacked(VEAttack(encoder, eps=2 / 255, **EXACT), kept=kept)
    later = VEAttack(encoder._with(_layer=layer), **EXACT)
    expected, rows = attacked(later), rows_of_each_pass(vit)
    assert all(a.levels.equal(b.levels) for a, b in zip(attacked(later, kept=kept), expected, strict=True))
    assert rows == [6] * passes


def test_the_weights_are_borrowed_once_and_given_back_on_closing(vit):
    before, weights = snapshot(vit), []
    with vit.blocks[0].register_forward_pre_hook(lambda block, _: weights.append(block.norm1.weight)):
        stream = attack_images(VEAttack(vit, batch_size=2, **EXACT), JOBS, True, CleanTokens())
        assert [next(stream).job.name for _ in range(3)] == ["0", "1", "2"]
        stream.close()
    assert len(set(map(id, weights))) == 1
    assert snapshot(vit) == before
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated")])
def test_streams_and_prototypes_back_off_when_memory_runs_out(error, vit, prototypes):
    def limit(_module, inputs):
        if len(inputs[0]) > 2:
            raise error

    vit.blocks[0].register_forward_pre_hook(limit)
    assert [each.job for each in attacked(VEAttack(vit, **EXACT))] == JOBS
    torch.testing.assert_close(tiny.prototypes(vit).tokens, prototypes.tokens)
