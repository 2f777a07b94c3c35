import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from paattack_plugin import Encoder, load_model
from paattack_plugin.encoders.defences import load_visual_weights, read_visual_weights
from tests import tiny


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit_small_patch16_224", "timm:NAME"),
        ("hf:./absent/model", "No model folder"),
        ("open_clip:ViT-B-32", "no pretrained weights"),
        ("timm:vit_base_patch16_gap_224.none", "pretrained tag"),
        ("timm:vit_large_patch14_224", "no pretrained weights"),
    ],
)
def test_names_without_pretrained_weights_are_refused(name, message):
    with pytest.raises((ValueError, RuntimeError, OSError), match=message):
        load_model(name)


def test_checkpoint_with_missing_weights_is_refused(tmp_path):
    tiny.clip().save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["visual_projection.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="would be random"):
        load_model(f"hf:{tmp_path}")


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="custom code"):
        load_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("part", ["visual", ""])
def test_open_clip_weights_give_the_same_tokens_in_a_transformers_tower(part, tmp_path, x):
    defended = tiny.open_clip_model(seed=5)
    torch.save(defended.get_submodule(part).state_dict(), tmp_path / "fare.pt")
    weights = read_visual_weights(str(tmp_path / "fare.pt"))
    llava, clip = tiny.llava(), tiny.clip()
    for model in (llava, clip):
        load_visual_weights(model, weights)
    ours = Encoder(llava, mean=tiny.MEAN, std=tiny.STD).tokens(x)
    torch.testing.assert_close(ours, Encoder(defended, feature_layer=-2).tokens(x), atol=1e-4, rtol=1e-4)
    embedding = Encoder(clip, mean=tiny.MEAN, std=tiny.STD).embedding(x)
    torch.testing.assert_close(embedding, defended.encode_image(tiny.normalize(x)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("vision", [{"layers": 3}, {"layers": 5}, {"image_size": 48}])
def test_weights_that_do_not_fit_change_nothing(vision):
    llava = tiny.llava()
    before = Encoder(llava).identity(normalization=False, weights=True)
    with pytest.raises(ValueError, match="do not fit"):
        load_visual_weights(llava, tiny.open_clip_model(seed=5, **vision).visual.state_dict())
    assert Encoder(llava).identity(normalization=False, weights=True) == before


def test_pickled_objects_are_not_loaded(tmp_path):
    torch.save({"path": Path("x")}, tmp_path / "fare.pt")
    with pytest.raises(ValueError, match="plain tensors"):
        read_visual_weights(str(tmp_path / "fare.pt"))
