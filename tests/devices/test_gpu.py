import pytest
import torch

from examples.benchmarks.plain_loop import mean_objective
from paattack_plugin import PAAttack, Prototypes
from tests import tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16", "fp16"])
@pytest.mark.parametrize("make", [PAAttack, PAAttack.fast])
def test_model_moved_to_the_gpu_is_attacked_as_on_the_cpu(make, precision, vit, prototypes, x):
    attack = make(vit, prototypes, steps=(5, 10), seed=0, precision="fp32")
    clean, on_cpu = (mean_objective(vit, x, images, prototypes.tokens) for images in (x, attack(x)))
    vit.cuda()
    attack.precision = precision
    adversarial = attack(x)
    assert adversarial.is_cuda
    assert (adversarial.cpu() - x).abs().max() <= 4 / 255
    assert mean_objective(vit.cpu(), x, adversarial.cpu(), prototypes.tokens) - clean > 0.9 * (on_cpu - clean)


def test_prototypes_build_on_the_gpu(vit):
    x = torch.cat([tiny.images(1, seed=seed) * (1 - torch.rand(4, 1, 1, 1) / 50) for seed in range(3)])
    clusters = [image.cluster for image in Prototypes.build(vit.cuda(), x, k=3).guidance]
    assert [len(set(clusters[start : start + 4])) for start in (0, 4, 8)] == [1, 1, 1]
    assert len(set(clusters)) == 3
