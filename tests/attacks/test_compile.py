import pickle
from functools import cache

import pytest
import torch
from torch._dynamo.utils import counters

from paattack_plugin import Encoder, MAttack, PAAttack
from paattack_plugin.execution import compiling
from tests import tiny
from tests.snapshots import snapshot


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_blocks_agree_compile_once_and_see_new_weights(device, x, monkeypatch):
    if device == "cpu":  # the same tracing, without half a minute of compiling C++
        monkeypatch.setattr(
            compiling, "_compiled", cache(lambda _: torch.compile(compiling._call, backend="aot_eager"))
        )
    torch.compiler.reset()
    counters.clear()
    model = tiny.llava().to(device)
    encoder = Encoder(model, mean=tiny.MEAN, std=tiny.STD)
    options = {"prototypes": tiny.prototypes(encoder), "steps": (1, 2), "seed": 0, "precision": "fp32"}
    compiled, eager = PAAttack(encoder, compile=True, **options), PAAttack(encoder, **options)
    before, first = snapshot(model.cpu()), None
    for seed in (0, 7):
        tiny.lively(model, seed).to(device) if seed else model.to(device)
        result = compiled(x)
        assert (result == eager(x)).float().mean() > 0.99
        assert counters["stats"]["unique_graphs"] == 1
        assert not counters["graph_break"]
        if first is None:
            first = result
            assert device == "cuda" or snapshot(model) == before
    assert (result == first).float().mean() < 0.6
    assert torch.equal(pickle.loads(pickle.dumps(compiled))(x), result)


def test_surrogates_of_equal_width_keep_their_own_weights(x, monkeypatch):
    monkeypatch.setattr(compiling, "_compiled", lambda _: compiling._call)  # the weights are kept all the same
    models, options = [tiny.vit(seed=0), tiny.vit(seed=1)], {"target": x[0], "steps": 2, "seed": 0}
    attack, expected = MAttack(models, compile=True, **options), MAttack(models, **options)(x)
    assert torch.equal(attack(x), expected)
    assert torch.equal(attack(x), expected)
