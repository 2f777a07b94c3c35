import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from paattack_plugin import Encoder, load_model, load_processor
from paattack_plugin.cli import main
from paattack_plugin.encoders import Session
from paattack_plugin.encoders.identity import fingerprint
from paattack_plugin.encoders.loading import with_trained_activation
from paattack_plugin.encoders.visual_weights import VisualWeights, load_visual_weights, read_visual_weights
from paattack_plugin.evaluation import TransformersVictim
from paattack_plugin.migrations.fingerprints import in_todays_form
from paattack_plugin.runs.shards import choose_device
from tests import tiny, tiny_vlms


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


@pytest.mark.parametrize("vision", [{"layers": 3}, {"layers": 5}, {"patch_size": 16}])
def test_weights_that_do_not_fit_change_nothing(vision):
    llava = tiny.llava()
    before = Encoder(llava).identity(normalization=False, weights=True)
    with pytest.raises(ValueError, match="do not fit"):
        load_visual_weights(llava, VisualWeights(tiny.open_clip_model(seed=5, **vision).visual.state_dict()))
    assert Encoder(llava).identity(normalization=False, weights=True) == before


def test_pickled_objects_are_not_loaded(tmp_path):
    torch.save({"path": Path("x")}, tmp_path / "fare.pt")
    with pytest.raises(ValueError, match="plain tensors"):
        read_visual_weights(str(tmp_path / "fare.pt"))


def test_a_tower_of_another_resolution_brings_its_processor_and_token_count(tmp_path):
    llava, defended = load_model(tiny_vlms.save("llava", tmp_path)), tiny.open_clip_model(seed=5, image_size=24)
    load_visual_weights(llava, VisualWeights(defended.visual.state_dict()))
    image = tiny.pillow(tiny.images(1, (50, 70))[0])
    inputs = load_processor(llava)(images=image, text="<image> a", return_tensors="pt")
    assert (inputs["input_ids"] == tiny_vlms.IMAGE).sum() == llava.config.image_seq_length == 9
    theirs = Encoder(defended, -2, mean=0, std=1).tokens(inputs["pixel_values"])[0]
    torch.testing.assert_close(Session(Encoder(llava)).file_tokens([image])[0], theirs, atol=1e-4, rtol=1e-4)
    assert TransformersVictim(llava)([image], ["a dog"], 3)[0]


def save_defended(folder, **preprocessing):
    model = tiny.open_clip_model(seed=5)
    for block in model.visual.transformer.resblocks:
        block.mlp.gelu = torch.nn.GELU()
    torch.save(model.state_dict(), folder / "weights.bin")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": {}, "preprocess_cfg": preprocessing}))
    return model, read_visual_weights(str(folder / "weights.bin"))


def test_the_tower_takes_the_activation_that_the_weights_were_trained_with(llava_name, tmp_path, x):
    llava, (defended, weights) = load_model(llava_name), save_defended(tmp_path, mean=tiny.MEAN, std=tiny.STD)
    load_visual_weights(llava, weights)
    torch.testing.assert_close(Encoder(llava).tokens(x), Encoder(defended, -2).tokens(x), atol=1e-4, rtol=1e-4)


def test_weights_for_another_normalisation_are_refused(llava_name, tmp_path):
    with pytest.raises(ValueError, match="trained with mean"):
        load_visual_weights(load_model(llava_name), save_defended(tmp_path, mean=0.5, std=0.5)[1])


@pytest.mark.parametrize(
    ("name", "built"),
    [
        ("vit_large_patch14_clip_224.openai", "vit_large_patch14_clip_quickgelu_224.openai"),
        ("vit_base_patch16_clip_224.metaclip_2pt5b", "vit_base_patch16_clip_quickgelu_224.metaclip_2pt5b"),
        ("vit_base_patch16_clip_quickgelu_224.openai", None),
        ("vit_base_patch16_clip_224.laion2b", None),
        ("vit_base_patch16_clip_224.openai_ft_in1k", None),  # fine-tuned with GELU
        ("vit_small_patch16_224", None),
    ],
)
def test_timm_names_get_the_activation_of_their_weights(name, built):
    assert with_trained_activation(name) == (built or name)


@pytest.mark.parametrize("family", ["llava", "blip2", "qwen3_vl"])
def test_only_the_vision_side_goes_to_the_device(family, tmp_path):
    model = load_model(tiny_vlms.save(family, tmp_path), "meta", vision_only=True)
    moved = {name for name, weight in model.named_parameters() if weight.is_meta}
    assert moved == {name for name, _ in model.named_parameters() if "vision_" in name or "visual" in name}


def test_a_model_is_loaded_in_the_type_that_is_asked_for(tmp_path):
    tiny.clip().half().save_pretrained(tmp_path)
    kinds = {None: torch.float32, "auto": torch.float16, "bf16": torch.bfloat16, torch.float16: torch.float16}
    assert {dtype: load_model(f"hf:{tmp_path}", dtype=dtype).dtype for dtype in kinds} == kinds
    with pytest.raises(ValueError, match="dtype"):
        load_model(f"hf:{tmp_path}", dtype="int8")


def test_a_device_map_places_a_transformers_model_and_no_other(llava_name, tmp_path, capsys):
    places = {"model.vision_tower": "cpu", "model.multi_modal_projector": "cpu", "model.language_model": "disk"}
    places["lm_head"] = "disk"
    model = load_model(llava_name, device_map=places)
    assert model.lm_head.weight.is_meta and Encoder(model).device.type == "cpu"
    with pytest.raises(ValueError, match="only hf: models"):
        load_model("timm:vit_tiny_patch16_224", device_map="auto")
    with pytest.raises(ValueError, match="names 'nope'"):
        load_model(llava_name, device_map={"": "cpu", "nope": "cpu"})
    command = ["attack", str(tiny.write_images(tmp_path / "in", ["a.png"])), "--attack", "veattack", "--steps", "1"]
    command += ["--out", str(tmp_path / "out"), "--device-map"]
    assert main([*command, "auto", "--model", "timm:vit_tiny_patch16_224"]) == 2
    assert main([*command, '{"model": "disk", "lm_head": "cpu"}', "--model", llava_name]) == 2
    assert "weights are offloaded" in capsys.readouterr().err
    assert main([*command, json.dumps(places), "--model", llava_name]) == 0


@pytest.mark.parametrize(("has_mps", "chosen"), [(True, "mps"), (False, "cpu")])
def test_mps_is_chosen_where_there_is_no_cuda(has_mps, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert choose_device(None).type == chosen


def test_the_fingerprint_is_the_same_in_every_dtype_and_changes_with_training(vit):
    digest, version_1 = Encoder(vit).identity(weights=True).weights, fingerprint(Encoder(vit).tower.feature_weights())
    assert in_todays_form(version_1, Encoder(vit)) == digest
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        assert Encoder(tiny.vit().to(dtype)).identity(weights=True).weights == digest
    vit(tiny.images()).sum().backward()
    torch.optim.Adam(vit.parameters(), 1e-4).step()
    assert Encoder(vit).identity(weights=True).weights != digest
    assert in_todays_form(version_1, Encoder(vit)) == version_1


def test_overrides_outrank_the_whole_processors_own_options(tmp_path):
    model, image = load_model(tiny_vlms.save("internvl", tmp_path)), tiny.pillow(tiny.images(1, (32, 64))[0])
    for overrides, views in [({}, 3), ({"crop_to_patches": False}, 1)]:
        processor = load_processor(model, overrides)
        assert len(processor(images=image, text="<image>", return_tensors="pt")["pixel_values"]) == views
        assert len(Session(Encoder(model, processor=processor)).file_tokens([image])[0]) == 16 * views
    assert len(Session(Encoder(model)).file_tokens([image])[0]) == 16 * 3
    with pytest.raises(ValueError, match=r"no setting tiles.*crop_to_patches"):
        load_processor(model, {"tiles": False})


def test_qwens_pixel_cap_can_be_set(tmp_path):
    model, x = load_model(tiny_vlms.save("qwen3_vl", tmp_path)), tiny.images(1, (96, 96))
    capped = Encoder(model, processor=load_processor(model, {"max_pixels": 48 * 48}))
    assert (Encoder(model).grid(x), capped.grid(x)) == ((12, 12), (6, 6))


def test_the_authors_padding_and_prompt_can_be_set(tmp_path):
    model, image = load_model(tiny_vlms.save("llava", tmp_path)), tiny.pillow(torch.zeros(3, 16, 64))
    template = "a dog . user : <image> {{ messages[0].content[1].text }} assistant :"
    processor = load_processor(model, {"do_pad": True, "chat_template": template})
    framed = Encoder(model, processor=processor).frame(image)
    assert (framed.getpixel((16, 0)), framed.getpixel((16, 16))) == (tuple(int(255 * v) for v in tiny.MEAN), (0, 0, 0))
    inputs = TransformersVictim(model, processor).inputs([image], ["red"])
    assert processor.decode(inputs["input_ids"][0], skip_special_tokens=True) == "a dog . user : red assistant :"
